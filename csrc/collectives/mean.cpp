#include "collectives/mean.h"

#include "collectives/dense.h"

namespace horosign {

void exchange_blocks(Program& program, Exchange exchange, Code code, int64_t words,
                     const void* ballot, void* output, void* remainder) {
  const int64_t block_bytes = code == Code::Fine ? sizeof(FineBlock) : sizeof(Block);
  const int voters = program.size(), me = program.position();
  const auto equal = [&](int64_t each) {
    return Parts::even(each * voters, voters).times(block_bytes);
  };
  if (exchange == Exchange::Allgather) return allgather(program, ballot, output, equal(words));

  const Parts shards = Parts::even(words, voters), bytes = shards.times(block_bytes);
  const int64_t own = shards.count(me);
  std::byte* const ballots = program.scratch(equal(own).total());
  alltoall(program, ballot, bytes, ballots, equal(own));
  void* const verdict = static_cast<std::byte*>(output) + bytes.first(me);
  // The remainder takes the place of a rank's own weights, whose shared ones are zeros.
  program.after(0, [=, &lane = program.lane()] {
    const Stretch stretch{remainder, nullptr, nullptr, nullptr, own * kWordBits, 0};
    const Distances distances{&stretch, 1, DType::BFloat16, code};
    lane.kernels.outer_step(distances, {ballots, voters, own, nullptr, 1, 0}, lane.stream);
    lane.kernels.measure(distances, verdict, nullptr, lane.stream);
    lane.kernels.outer_step(distances, {nullptr, 0, own, verdict, 1, 0}, lane.stream);
  });
  share_parts(program, 1, output, bytes);
}

}  // namespace horosign

#include "engine/translate.h"

#include <algorithm>
#include <numeric>

#include "collectives/dense.h"

namespace horosign {
namespace {

// Up to this much, sending everything to everyone costs less than a second round.
constexpr size_t kMaxDirectBytes = 32 << 10;

int position_of(int rank, const std::vector<int>& ranks) {
  return static_cast<int>(std::lower_bound(ranks.begin(), ranks.end(), rank) - ranks.begin());
}

std::vector<int> all_positions(const Program& program) {
  std::vector<int> positions(program.size());
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

int64_t vote_words(const Request& request) {
  int64_t words = 0;
  for (const TensorType& tensor : request.tensors) words += words_for(tensor.numel());
  return words;
}

// Calls `kernel` with each run of a vote's tensors that share a dtype, and the run's first index.
template <typename Kernel>
void for_each_bucket(const Operation& operation, Kernel kernel) {
  const std::vector<TensorType>& tensors = operation.request.tensors;
  std::vector<Slot> slots(tensors.size());
  int64_t word = 0;
  for (size_t i = 0, first = 0; i < tensors.size(); ++i) {
    slots[i].gradient = operation.inputs[i];
    slots[i].weight = operation.outputs[i];
    slots[i].numel = tensors[i].numel();
    slots[i].first_word = word;
    slots[i].zero_negative = operation.zero_negative;
    word += words_for(slots[i].numel);
    if (i + 1 < tensors.size() && tensors[i + 1].dtype == tensors[i].dtype) continue;
    const auto count = static_cast<int64_t>(i + 1 - first);
    kernel(Bucket{&slots[first], count, tensors[i].dtype, Rule::Sign}, first);
    first = i + 1;
  }
}

void add_majority_vote(Program& program, Operation& operation) {
  const Request& request = operation.request;
  const int64_t words = vote_words(request);
  if (words == 0) return;
  const bool ties = verdict_can_be_zero(program.size(), request.abstain, false);
  const Vote vote{request.exchange, words, request.abstain,
                  planes_at(operation.packed.get(), words, request.abstain),
                  planes_at(program.scratch(planes_bytes(words, ties)), words, ties)};
  exchange_ballots(program, vote, all_positions(program));
  program.after(1, [&lane = program.lane(), &operation, verdict = vote.verdict] {
    for_each_bucket(operation, [&](const Bucket& bucket, size_t) {
      lane.kernels.unpack(bucket, verdict, lane.stream);
    });
  });
}

void add_verdict(Program& program, Operation& operation, const std::vector<int>& ranks) {
  const int64_t words = operation.outcome.numbers.at(0);
  operation.results = {program.lane().pool.take(planes_bytes(words, true))};
  std::vector<int> voters;
  for (const Note& note : operation.outcome.notes) {
    for (const int rank : note.ranks.list()) voters.push_back(position_of(rank, ranks));
  }
  exchange_ballots(program,
                   {static_cast<Exchange>(operation.outcome.numbers.at(1)), words, true,
                    operation.vote.ballot, planes_at(operation.results[0].get(), words, true)},
                   voters);
}

Reduction reduction(const Operation& operation, size_t i) {
  const Request& request = operation.request;
  Reduction how{};
  how.output = operation.outputs[i];
  how.numel = request.tensors[i].numel();
  how.dtype = request.tensors[i].dtype;
  how.op = request.op == Op::Min       ? ReduceOp::Min
           : request.op == Op::Max     ? ReduceOp::Max
           : request.op == Op::Product ? ReduceOp::Product
                                       : ReduceOp::Sum;
  how.prescale = request.prescale;
  how.postscale = request.postscale;
  // Joined ranks are members too.
  if (request.op == Op::Average) how.divisor = static_cast<int>(request.members.list().size());
  return how;
}

void add_tensor(Program& program, Operation& operation, size_t i, int root, bool direct) {
  const Request& request = operation.request;
  const TensorType& tensor = request.tensors[i];
  if (request.kind == Kind::Allreduce) {
    return allreduce(program, operation.inputs[i], reduction(operation, i), direct);
  }
  if (request.kind == Kind::Broadcast) {
    return broadcast(program, operation.outputs[i], tensor.bytes(), root,
                     direct || program.size() == 2);
  }
  if (request.kind == Kind::Reducescatter) {
    const Parts rows = Parts::even(tensor.shape[0], program.size());
    return reducescatter(program, operation.inputs[i], rows.times(tensor.row_elements()),
                         reduction(operation, i));
  }
  const int64_t row_bytes = tensor.row_elements() * element_bytes(tensor.dtype);
  const auto rows = operation.outcome.numbers.begin() + i * program.size();
  const Parts received = Parts(std::vector<int64_t>(rows, rows + program.size())).times(row_bytes);
  void* output = operation.results.emplace_back(program.lane().pool.take(received.total())).get();
  if (request.kind == Kind::Allgather) {
    allgather(program, operation.inputs[i], output, received);
  } else {
    alltoall(program, operation.inputs[i], Parts(request.splits).times(row_bytes), output,
             received);
  }
}

}  // namespace

void pack_vote(Operation& operation, const Lane& lane, int32_t* nonfinite) {
  const int64_t words = vote_words(operation.request);
  if (words == 0) return;
  operation.packed = lane.pool.take(planes_bytes(words, operation.request.abstain));
  const Bits ballot = planes_at(operation.packed.get(), words, operation.request.abstain);
  for_each_bucket(operation, [&](const Bucket& bucket, size_t first) {
    lane.kernels.cast(bucket, ballot, nonfinite + first, lane.stream);
  });
}

void add_to_program(Program& program, Operation& operation, const std::vector<int>& ranks,
                    size_t launch_bytes) {
  const Request& request = operation.request;
  if (request.kind == Kind::Verdict) return add_verdict(program, operation, ranks);
  if (request.kind == Kind::Cast) {
    return exchange_ballots(program, operation.vote, all_positions(program));
  }
  if (request.op == Op::MajorityVote) return add_majority_vote(program, operation);
  const bool direct = launch_bytes * (program.size() - 1) <= kMaxDirectBytes;
  for (size_t i = 0; i < request.tensors.size(); ++i) {
    add_tensor(program, operation, i, position_of(request.root, ranks), direct);
  }
}

}  // namespace horosign

// What the runner keeps in flight, and how much memory that takes.
#include <sys/mman.h>

#include "kernels/cpu/paths.h"
#include "task.h"

namespace horosign::testing {
namespace {

// Its peer never answers.
class Unanswered final : public Transport {
 public:
  std::unique_ptr<Transfer> start(const Phase&, Tag) override {
    ++phases;
    return std::make_unique<Waiting>();
  }

  int phases = 0;

 private:
  struct Waiting final : Transfer {
    bool done() override { return false; }
  };
};

// Launches a hundred sums of that size between two ranks.
void check_in_flight(int64_t megabytes, int launches) {
  const int64_t bytes = megabytes << 20;
  void* tensor = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(tensor != MAP_FAILED);
  Unanswered transport;
  const Settings settings;
  Runner runner(transport, cpu::portable_kernels(), settings, nullptr);
  for (uint64_t number = 1; number <= 100; ++number) {
    const auto sum = std::make_shared<Operation>();
    sum->request.members = RankSet({0, 1});
    sum->request.tensors = {{DType::Float32, {bytes / 4}}};
    sum->inputs = {tensor};
    sum->outputs = {tensor};
    runner.launch({number, sum->request.members, {}}, {sum}, {});
  }
  while (runner.advance()) continue;
  CHECK_THAT(transport.phases == launches, std::to_string(transport.phases) + " have started.");
  // Each takes in the peer's half.
  CHECK(runner.stats().buffer_bytes == static_cast<uint64_t>(launches * bytes / 2));
}

TEST(several_large_sums_are_in_flight_in_bounded_memory) {
  check_in_flight(1, 32);
  check_in_flight(32, 4);  // The optimizer's largest buckets.
  check_in_flight(128, 2);
  check_in_flight(256, 1);
}

// Freeing it waits for the device, which may be waiting for a peer that waits for this engine.
TEST(pinned_memory_is_freed_only_while_the_stream_is_idle) {
  Job(1).run([](const Rank& rank) {
    Task vote, on_cpu;
    vote.op = Op::MajorityVote;
    on_cpu.on_gpu = false;
    vote.rows.assign(200, 1);  // Its flags leave a buffer too large for those of the next.
    Started(rank, vote).check();
    vote.rows = {1};
    std::atomic<bool> open{false};
    std::deque<Started> started;
    started.emplace_back(rank, vote, false, [&](Operation&, Tensors& tensors) {
      tensors.gate = [&] { return open.load(); };
    });
    while (++vote.seed < 4200) started.emplace_back(rank, vote, false);
    on_cpu.seed = vote.seed;
    Started(rank, on_cpu).check();
    CHECK(rank.gpu.pinned_frees() == 0);
    open = true;
    for (const Started& one : started) one.check();
    AWAIT(rank.gpu.pinned_frees() > 0);
  });
}

}  // namespace
}  // namespace horosign::testing

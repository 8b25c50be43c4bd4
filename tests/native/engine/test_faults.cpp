// A failure of NCCL or of a GPU on one rank reaches every rank, and leaves nothing running.
#include "fake_nccl.h"
#include "kernels/cpu/paths.h"
#include "task.h"

namespace horosign::testing {
namespace {

using fake_nccl::Mishap;

// A task that makes that call of NCCL's.
Task task_with(const std::string& call) {
  Task task;
  task.rows = {call == "ncclAllReduce" ? 9000 : 300};
  if (call == "ncclBroadcast") task.kind = Kind::Broadcast;
  if (call != "ncclAllReduce" && call != "ncclBroadcast") task.op = Op::MajorityVote;
  if (call != "ncclAllGather") task.exchange = Exchange::Sharded;
  return task;
}

void check_failed(const Rank& rank, const Started& started, const std::string& cause) {
  const std::string error = started.error(Failure::Other);
  CHECK_THAT(contains(error, cause), error);
  CHECK_THAT(rank.gpu.unfinished() == 0, "The GPU can still write to the failed tensors.");
  CHECK(rank.engine.fault().value().error == error);
  Task later;
  later.on_gpu = false;
  CHECK(Started(rank, later).error(Failure::Other) == error);
}

// Arms a failure on `victim`, before or after NCCL has connected. New engines must then work.
void check_fault(int size, int victim, bool connected, const Task& task, const std::string& cause,
                 const std::function<void(const FakeGpu&)>& arm) {
  Job job(size);
  if (!connected) arm(*job.gpus[victim]);
  const auto program = [&](const Rank& rank) {
    if (connected) Started(rank, task).check();
    if (connected && rank.rank == victim) arm(rank.gpu);
    const Started first(rank, task);
    rank.wait(*first.operation);
    const std::string error =
        "the engine of rank " + std::to_string(victim) + " on node failed: " + cause;
    // A rank can have all that it needs from the victim before that fails.
    if (rank.rank != victim && first.operation->outcome.failure() == Failure::None) {
      first.check();
      return check_failed(rank, Started(rank, task), error);
    }
    check_failed(rank, first, error);
  };
  job.run(program, true);
  job.run([&](const Rank& rank) { Started(rank, task).check(); });
}

void check_failing_call(int size, int victim, bool connected, const std::string& call,
                        int skips = 0) {
  check_fault(size, victim, connected, task_with(call),
              call + " failed: unhandled system error (as the test asked)",
              [&](const FakeGpu& gpu) { fake_nccl::fail_call(gpu, call, skips); });
}

TEST(an_nccl_error_at_start_up_reaches_every_rank) {
  check_failing_call(3, 0, false, "ncclGetUniqueId");
  check_failing_call(2, 0, false, "ncclCommInitRankConfig");
  check_failing_call(4, 2, false, "ncclCommInitRankConfig");
}

TEST(an_nccl_error_in_a_call_reaches_every_rank) {
  int size = 2;
  for (const char* call :
       {"ncclGroupStart", "ncclSend", "ncclRecv", "ncclGroupEnd", "ncclAllGather", "ncclAllReduce",
        "ncclBroadcast", "ncclCommGetAsyncError"}) {
    check_failing_call(size, 0, true, call);
    check_failing_call(size, size - 1, true, call);
    size = 2 + (size + 2) % 3;
  }
  check_failing_call(3, 1, true, "ncclSend", 1);      // In the middle of a group.
  check_failing_call(3, 1, true, "ncclGroupEnd", 1);  // In the second phase.
}

TEST(ranks_blocked_in_their_first_nccl_call_learn_that_a_peer_has_failed) {
  check_failing_call(3, 2, false, "ncclSend");
  check_failing_call(2, 0, false, "ncclAllGather");
}

TEST(an_nccl_error_after_in_progress_reaches_every_rank_under_the_name_of_its_call) {
  for (const std::string call : {"ncclCommInitRankConfig", "ncclGroupEnd", "ncclAllGather",
                                 "ncclAllReduce", "ncclBroadcast"}) {
    check_fault(3, 1, call != "ncclCommInitRankConfig", task_with(call),
                call + " failed: unhandled",
                [&](const FakeGpu& gpu) { fake_nccl::fail_call(gpu, call + " in progress"); });
  }
}

// Rank 1 fails at start-up, once rank 0 is waiting for it there.
void check_lone_start_up(int communicators_left) {
  Job job(2);
  job.nccl[1] = [] {
    nccl::Api api = fake_nccl::api();
    api.CommInitRankConfig = [](nccl::Comm*, int, nccl::UniqueId, int, nccl::Config*) {
      AWAIT(fake_nccl::communicators() == 1);
      return static_cast<nccl::Result>(2);
    };
    return api;
  };
  job.run(
      [&](const Rank& rank) {
        check_failed(rank, Started(rank, Task{}), "ncclCommInitRankConfig failed");
        CHECK(rank.rank == 1 || fake_nccl::communicators() == communicators_left);
      },
      true);
}

TEST(a_start_up_that_waits_for_a_failed_rank_is_aborted) { check_lone_start_up(0); }

// test_native_engine.py checks the warning.
TEST(a_call_that_is_forced_to_block_is_not_aborted_but_its_rank_still_fails) {
  fake_nccl::force_blocking();
  check_lone_start_up(1);
}

TEST(an_nccl_error_in_the_background_reaches_every_rank) {
  for (const Mishap mishap : {Mishap::ErrorAndHang, Mishap::ErrorAndEnd}) {
    for (int size = 2; size <= 4; ++size) {
      check_fault(size, size % 3 % size, true, task_with(size == 3 ? "ncclSend" : "ncclAllGather"),
                  "an NCCL transfer failed",
                  [&](const FakeGpu& gpu) { fake_nccl::fail_kernel(gpu, mishap); });
    }
  }
}

// Aborting one waits for the device, on which the other's kernel is stuck. So both orders are
// tried.
TEST(several_communicators_are_aborted_together) {
  for (const int stuck : {1, 2}) {
    std::atomic<int> connected{0};
    Job(3).run(
        [&](const Rank& rank) {
          std::vector<Task> pairs(3);
          for (const int peer : {1, 2}) {
            pairs[peer].members = {0, peer};
            if (pairs[peer].includes(rank.rank)) Started(rank, pairs[peer]).check();
          }
          ++connected;
          AWAIT(connected == 3);
          if (rank.rank == 0) fake_nccl::fail_kernel(rank.gpu, Mishap::ErrorAndHang);
          const Task task = pairs[stuck].includes(rank.rank) ? pairs[stuck] : Task{};
          check_failed(rank, Started(rank, task), "an NCCL transfer failed");
        },
        true);
  }
}

TEST(an_nccl_transfer_that_never_ends_times_out) {
  Job job(2);
  for (Settings& settings : job.settings) settings.timeout_seconds = 2;
  fake_nccl::fail_kernel(*job.gpus[1], Mishap::SilentHang);
  job.run(
      [](const Rank& rank) {
        check_failed(rank, Started(rank, Task{}),
                     "NCCL has made no progress with allreduce 'task 0' among ranks 0, 1 in 4 s");
      },
      true);
}

// The transfer takes twice the deadline, for all of which rank 2 waits in the next launch.
TEST(an_nccl_transfer_may_take_any_time_while_its_bytes_flow) {
  Job job(3);
  for (Settings& settings : job.settings) {
    settings.timeout_seconds = 0.5;
    settings.fusion_bytes = 0;
    settings.nccl_slice_bytes = 4000;
  }
  job.run([](const Rank& rank) {
    Task large, next;
    large.kind = Kind::Broadcast;
    large.rows = {25000};
    large.members = {0, 1};
    next.seed = 1;
    Started(rank, next).check();
    fake_nccl::limit_rate(50000);
    std::optional<Started> first;
    if (large.includes(rank.rank))
      AWAIT((first ? *first : first.emplace(rank, large)).operation->matched.load());
    Started(rank, next).check();
    if (first) first->check();
  });
}

TEST(every_large_transfer_over_nccl_is_cut_into_slices) {
  for (const Kind kind : {Kind::Allreduce, Kind::Allgather, Kind::Broadcast, Kind::Alltoall,
                          Kind::Reducescatter, Kind::Cast}) {
    Job job(3);
    for (Settings& settings : job.settings) settings.nccl_slice_bytes = 2000;
    job.run([&](const Rank& rank) {
      Task task;
      task.kind = kind;
      task.rows = {kind == Kind::Cast ? 999 : 9001};
      Started(rank, task).check();
      CHECK(fake_nccl::most_bytes_received() <= 2 * 2000);  // The double's allreduce is no ring.
    });
  }
}

TEST(an_operation_fails_only_once_the_gpu_is_done_with_its_tensors) {
  std::atomic<bool> packing{false}, failed{false};
  const auto program = [&](const Rank& rank) {
    if (rank.rank == 0) {
      // Its stream stays busy for many polls after the fault.
      const auto delay = [&](Operation&, Tensors& tensors) {
        tensors.gate = [&, polls = 0]() mutable { return packing = true, failed && ++polls > 20; };
      };
      return check_failed(rank, Started(rank, task_with("ncclSend"), true, delay), "illegal");
    }
    AWAIT(packing.load());
    const auto vote = std::make_shared<Operation>();
    vote->request.details = MajorityVoteRequest{};
    vote->gpu = &rank.gpu;
    rank.gpu.break_down();
    rank.engine.submit(vote, true);
    rank.wait(*vote);
    failed = true;
  };
  Job(2, GpuTransport::Mpi).run(program, true);
}

// The fault of rank 1 of two, which waits for rank 0 over a link on which nothing arrives.
Abort fault_without_rank_0(bool link_fails) {
  struct Link final : Transport {
    struct Waiting final : Transfer {
      bool done() override { return false; }
    };
    std::unique_ptr<Transfer> start(const Phase& phase, Tag) override {
      if (phase.sends.empty()) return std::make_unique<Waiting>();
      if (fails) throw LinkError(0, "a process failed");
      return std::make_unique<AlreadyDone>();
    }
    bool fails = false;
  };
  auto link = std::make_unique<Link>();
  link->fails = link_fails;
  Job job(2);
  job.settings[1].timeout_seconds = 0.5;
  Engine engine(job.settings[1], std::move(link), cpu::portable_kernels(), nullptr);
  const Rank rank{1, 2, engine, *job.gpus[1]};
  Task task;
  task.on_gpu = false;
  const Started started(rank, task);
  rank.wait(*started.operation);
  const Abort fault = engine.fault().value();
  CHECK(started.error(fault.failure) == fault.error);
  return fault;
}

TEST(a_dead_rank_and_a_silent_one_are_different_failures) {
  const Abort dead = fault_without_rank_0(true), silent = fault_without_rank_0(false);
  CHECK(dead.failure == Failure::RankDied &&
        dead.error == "rank 0 on node is lost: a process failed");
  CHECK(silent.failure == Failure::RankLost &&
        contains(silent.error, "rank 0 on node does not answer"));
}

TEST(a_gpu_that_fails_ends_the_job_on_every_rank) {
  for (const GpuTransport transport : {GpuTransport::Nccl, GpuTransport::Mpi}) {
    std::promise<void> broken;
    const std::shared_future<void> has_broken = broken.get_future().share();
    const auto program = [&](const Rank& rank) {
      const std::string cause = "rank 1 on node failed: an illegal memory access";
      Started(rank, Task{}).check();
      if (rank.rank != 1) {
        has_broken.wait();
        return check_failed(rank, Started(rank, Task{}), cause);
      }
      const Started started(rank, Task{});
      rank.gpu.break_down();
      broken.set_value();
      CHECK(contains(started.error(Failure::Other), cause));
    };
    Job(3, transport).run(program, true);
  }
}

}  // namespace
}  // namespace horosign::testing

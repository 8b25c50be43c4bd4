// Many threads on each engine. OPERATIONS, ROUNDS and SEED choose a longer or another run.
#include <algorithm>

#include "fake_nccl.h"
#include "task.h"

namespace horosign::testing {
namespace {

constexpr int kThreads = 3;

// The like thread of each rank starts the same tasks, in its own order, and waits in its own way.
void run_random_tasks(const Rank& rank, uint64_t seed, long operations) {
  std::mt19937_64 shared(seed), own(seed * 31 + rank.rank);
  for (long done = 0; done < operations;) {
    std::vector<Task> tasks;
    for (long left = std::min<long>(1 + shared() % 24, operations - done); left > 0; --left) {
      const Task task = Task::random(shared, rank.size, seed << 24 | done++);
      if (task.includes(rank.rank)) tasks.push_back(task);
    }
    std::shuffle(tasks.begin(), tasks.end(), own);
    std::deque<Started> started;
    for (const Task& task : tasks) started.emplace_back(rank, task, own() % 2);
    for (; !started.empty(); started.pop_back()) {
      if (own() % 16 == 0) AWAIT(started.back().operation->done.load());
      started.back().check();
    }
    rank.engine.take_done();
    rank.engine.record("batch", "pack", 0);
    CHECK(!rank.engine.fault());
    // The tensors of a batch are far smaller, so a buffer that is not used again would show here.
    CHECK(rank.engine.stats().buffer_bytes < 64 << 20);
  }
}

void on_several_threads(const std::function<void(int)>& body) {
  std::vector<std::thread> threads;
  for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(body, thread);
  for (std::thread& thread : threads) thread.join();
}

TEST(random_operations_from_several_threads_are_exact_in_engine_after_engine) {
  const long rounds = setting("ROUNDS", 6), seed = setting("SEED", 0);
  const long each = (setting("OPERATIONS", 1500) - 1) / (rounds * kThreads) + 1;
  for (long round = 0; round < rounds; ++round) {
    Job job(2 + round % 3, round % 2 ? GpuTransport::Mpi : GpuTransport::Auto);
    if (round % 4 == 2) job.settings[1].gpu_transport = GpuTransport::Mpi;
    for (Settings& settings : job.settings) {
      settings.fusion_bytes = round % 5 == 4 ? 0 : 1 << 16;
      if (round % 4 == 0) settings.nccl_slice_bytes = 1000;
    }
    job.run([&](const Rank& rank) {
      if (round % 3 == 1) rank.engine.trace("/dev/null");
      on_several_threads([&](int thread) {
        run_random_tasks(rank, (seed * rounds + round) * kThreads + thread, each);
        if (thread == 0) rank.engine.trace(std::nullopt);
      });
    });
  }
}

// What the leaver has submitted still completes, and the rest fails on every other rank.
TEST(a_rank_may_leave_with_operations_in_flight) {
  std::mt19937_64 random(setting("SEED", 0));
  for (long round = 0; round < setting("ROUNDS", 6); ++round) {
    const int size = 2 + round % 3, leaver = random() % size, submitted = random() % 30;
    std::vector<Task> tasks;
    for (int i = 0; i < 30; ++i) {
      tasks.push_back(Task::random(random, size, i));
      tasks.back().members.clear();
    }
    Job(size, round % 2 ? GpuTransport::Mpi : GpuTransport::Nccl).run([&](const Rank& rank) {
      std::deque<Started> started;
      for (int i = 0; i < (rank.rank == leaver ? submitted : 30); ++i) {
        started.emplace_back(rank, tasks[i]);
      }
      if (rank.rank == leaver || rank.rank % 2) rank.engine.leave();
      on_several_threads([&](int thread) {
        for (int i = thread; i < static_cast<int>(started.size()); i += kThreads) {
          if (i < submitted) {
            started[i].check();
          } else {
            CHECK(contains(started[i].error(Failure::Other), "has shut down"));
          }
        }
      });
    });
  }
}

TEST(an_nccl_error_at_a_random_moment_gives_no_wrong_result_and_no_hang) {
  std::mt19937_64 random(setting("SEED", 0));
  for (long round = 0; round < setting("ROUNDS", 6); ++round) {
    Job job(2 + round % 3);
    fake_nccl::fail_call(*job.gpus[random() % job.gpus.size()], "ncclGroupEnd", random() % 12);
    const uint64_t seed = random() % 1000;
    const auto program = [&](const Rank& rank) {
      // As in Python, the tensors of failed operations are kept.
      static auto& wreckage = *new std::deque<std::unique_ptr<Tensors>>;
      static std::mutex mutex;
      on_several_threads([&](int thread) {
        std::mt19937_64 shared(seed * kThreads + thread);
        for (int i = 0;; ++i) {
          const Task task = Task::random(shared, rank.size, i * kThreads + thread);
          if (!task.includes(rank.rank)) continue;
          std::unique_ptr<Tensors> held;
          const Started started(rank, task, true, [&](Operation&, Tensors& tensors) {
            held = std::make_unique<Tensors>(tensors);
          });
          rank.wait(*started.operation);
          if (started.operation->outcome.failure() == Failure::None) {
            started.check();
            continue;
          }
          CHECK(contains(started.error(Failure::Other), "ncclGroupEnd failed"));
          const std::lock_guard lock(mutex);
          return wreckage.push_back(std::move(held));
        }
      });
    };
    job.run(program, true);
  }
}

}  // namespace
}  // namespace horosign::testing

// Exact results on GPU tensors, over NCCL and staged through the host.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "fake_nccl.h"
#include "task.h"

namespace horosign::testing {
namespace {

// On 2 to 4 ranks: one by one, then all at once, when the small ones are fused.
void check_everywhere(GpuTransport transport, const std::vector<Task>& tasks,
                      const std::vector<std::string>& nccl_calls) {
  for (int size = 2; size <= 4; ++size) {
    Job(size, transport).run([&](const Rank& rank) {
      run_singly(rank, tasks);
      const uint64_t phases = rank.engine.stats().phases;
      run_together(rank, tasks);
      CHECK(rank.engine.stats().phases - phases < phases);
      for (const std::string& call : nccl_calls) {
        CHECK_THAT((fake_nccl::calls(call) > 0) == (transport == GpuTransport::Nccl), call);
      }
    });
  }
}

std::vector<Task> votes() {
  std::vector<Task> tasks;
  for (const Exchange exchange : {Exchange::Allgather, Exchange::Sharded}) {
    for (const bool abstain : {false, true}) {
      Task task;
      task.exchange = exchange;
      task.abstain = abstain;
      task.op = Op::MajorityVote;
      for (const auto& rows :
           std::vector<std::vector<int64_t>>{{0}, {1}, {63}, {64}, {65}, {1001}, {65, 0, 300}}) {
        task.rows = rows;
        task.dtype = static_cast<DType>(tasks.size() % 4);
        task.in_place = tasks.size() % 3;
        tasks.push_back(task);
      }
      task.op = Op::Sum;
      task.kind = Kind::Cast;
      for (const int64_t words : {1, 3, 21}) {
        task.rows = {words};
        task.carries = false;
        tasks.push_back(task);
        task.carries = true;
        if (!abstain) tasks.push_back(task);
      }
    }
  }
  return tasks;
}

// Allreduce and broadcast take another route from 32 KB on.
constexpr int64_t kManyRows = 4200;

std::vector<Task> dense_collectives() {
  std::vector<Task> tasks;
  for (const Kind kind :
       {Kind::Allreduce, Kind::Allgather, Kind::Broadcast, Kind::Alltoall, Kind::Reducescatter}) {
    Task task;
    task.kind = kind;
    task.columns = 2;
    // Twice each, as the seed decides whether the ranks' rows are equal.
    for (const auto& rows :
         std::vector<std::vector<int64_t>>{{0}, {1}, {7}, {kManyRows}, {5, 0, 33}}) {
      if (kind == Kind::Alltoall && rows.size() > 1) continue;
      task.rows = rows;
      for (const bool second : {false, true}) {
        task.in_place = second;
        task.root_position = second;
        tasks.push_back(task);
      }
    }
  }
  Task task;
  for (const DType dtype : {DType::Float16, DType::BFloat16, DType::Float64, DType::UInt8,
                            DType::Int8, DType::Int16, DType::Int32, DType::Int64}) {
    task.dtype = dtype;
    task.rows = {kManyRows * 8 / static_cast<int64_t>(element_bytes(dtype))};
    tasks.push_back(task);
  }
  for (const Op op : {Op::Average, Op::Min, Op::Max, Op::Product}) {
    task.op = op;
    task.dtype = DType::Float64;
    task.prescale = 2;
    task.postscale = 0.25;
    for (const int64_t rows : {int64_t{9}, kManyRows}) {
      task.rows = {rows};
      tasks.push_back(task);
    }
  }
  return tasks;
}

const std::vector<std::string> kVoteCalls{"ncclAllGather", "ncclSend", "ncclRecv"};
const std::vector<std::string> kDenseCalls{"ncclAllGather", "ncclAllReduce", "ncclBroadcast",
                                           "ncclSend"};

// Every rank starts the same random tasks, each in an order of its own.
void check_random_tasks(Job job, const std::function<void(Task&, int)>& adjust) {
  job.run([&](const Rank& rank) {
    std::mt19937_64 shared(1), own(rank.rank);
    for (int batch = 0; batch < 4; ++batch) {
      std::vector<Task> tasks;
      for (int i = 0; i < 40; ++i) {
        Task task = Task::random(shared, rank.size, batch * 40 + i);
        adjust(task, i);
        if (task.includes(rank.rank)) tasks.push_back(task);
      }
      std::shuffle(tasks.begin(), tasks.end(), own);
      std::deque<Started> started;
      for (const Task& task : tasks) started.emplace_back(rank, task);
      for (; !started.empty(); started.pop_front()) started.front().check();
    }
  });
}

void on_overlapping_sets(Task& task, int i) {
  task.members = std::vector<std::vector<int>>{{0, 1}, {1, 2}, {0, 2}, {1, 2, 3}, {3}, {}}[i % 6];
  task.root_position = 0;
  task.on_gpu = task.kind != Kind::Barrier;
}

TEST(votes_are_exact_over_nccl) { check_everywhere(GpuTransport::Nccl, votes(), kVoteCalls); }

TEST(votes_are_exact_when_staged) { check_everywhere(GpuTransport::Mpi, votes(), kVoteCalls); }

TEST(dense_collectives_are_exact_over_nccl) {
  check_everywhere(GpuTransport::Nccl, dense_collectives(), kDenseCalls);
}

TEST(dense_collectives_are_exact_when_staged) {
  check_everywhere(GpuTransport::Mpi, dense_collectives(), kDenseCalls);
}

// Rank r's scales are 2r + 1, whose mean is the number of ranks. Signs differ only by block.
TEST(a_mean_of_ballots_is_exact_on_a_gpu) {
  const auto ballot = [](int64_t words, int scale) {
    std::string bytes;
    for (int64_t word = 0; word < words; ++word) {
      Block block{{uint8_t(word), 0, 0xff, 1, 2, 3, 4, 5}, 0};
      const float wide = float(scale);
      memcpy(&block.scale, reinterpret_cast<const char*>(&wide) + 2, 2);
      bytes.append(reinterpret_cast<const char*>(&block), sizeof block);
    }
    return bytes;
  };
  for (const GpuTransport transport : {GpuTransport::Nccl, GpuTransport::Mpi}) {
    Job(3, transport).run([&](const Rank& rank) {
      Task task;
      task.dtype = DType::Int16;
      task.columns = sizeof(Block) / 2;
      for (const Exchange exchange : {Exchange::Allgather, Exchange::Sharded}) {
        for (const int64_t words : {0, 1, 20}) {
          task.rows = {words};
          ++task.seed;
          const std::string expected = exchange == Exchange::Sharded
                                           ? ballot(words, 3)
                                           : ballot(words, 1) + ballot(words, 3) + ballot(words, 5);
          const Started started(rank, task, true, [&](Operation& operation, Tensors& tensors) {
            operation.request.details = MeanRequest{exchange, rank.rank == 1};
            operation.inputs[0] = tensors.add(ballot(words, 2 * rank.rank + 1));
            operation.outputs[0] = tensors.add_output(expected.size());
            operation.remainder = tensors.add(std::string(7 * kWordBits * 2, '\0'));
          });
          CHECK(started.error(Failure::None).empty());
          const char* result = memory_behind(static_cast<char*>(started.operation->outputs[0]));
          CHECK(std::equal(expected.begin(), expected.end(), result));
        }
      }
    });
  }
}

// 1e8 - 1e8 + 1 is 1 in rank order, and 0 in float32 if the 1 comes before the last term.
TEST(a_large_sum_over_nccl_rounds_in_its_own_order_but_alike_on_all_ranks) {
  constexpr int64_t kNumbers = 9000;
  for (const GpuTransport transport : {GpuTransport::Nccl, GpuTransport::Mpi}) {
    std::vector<float> sums[3];
    Job(3, transport).run([&](const Rank& rank) {
      Task task;
      task.rows = {kNumbers};
      const std::vector<float> own(kNumbers, rank.rank == 0 ? 1e8f : rank.rank == 1 ? -1e8f : 1);
      const Started started(rank, task, true, [&](Operation& operation, Tensors& tensors) {
        operation.inputs[0] =
            tensors.add({reinterpret_cast<const char*>(own.data()), kNumbers * sizeof(float)});
      });
      CHECK(started.error(Failure::None).empty());
      const float* sum = memory_behind(static_cast<float*>(started.operation->outputs[0]));
      sums[rank.rank].assign(sum, sum + kNumbers);
    });
    CHECK(sums[0] == sums[1] && sums[0] == sums[2]);
    CHECK((sums[0] == std::vector<float>(kNumbers, 1)) == (transport == GpuTransport::Mpi));
  }
}

TEST(results_are_the_same_with_fusion_off_or_tiny) {
  for (const size_t fusion_bytes : {0, 100}) {
    Job job(3);
    for (Settings& settings : job.settings) settings.fusion_bytes = fusion_bytes;
    check_random_tasks(job, [](Task&, int) {});
  }
}

TEST(results_are_the_same_where_nccl_is_forced_to_block) {
  fake_nccl::force_blocking();
  check_random_tasks(Job(4, GpuTransport::Nccl), on_overlapping_sets);
}

TEST(a_round_over_nccl_gives_a_transfer_as_any_other_does) {
  nccl::UniqueId id;
  CHECK(fake_nccl::api().GetUniqueId(&id) == nccl::kSuccess);
  char bytes[] = {'a', 'b'};
  Job(2).run([&](const Rank& rank) {
    const GpuStream stream(rank.gpu);
    NcclTransport nccl(fake_nccl::api(), stream, id, {0, 1}, rank.rank,
                       Settings().nccl_slice_bytes);
    AWAIT(nccl.connected());
    Phase phase;
    (rank.rank ? phase.sends
               : phase.receives) = {{1 - rank.rank, device_address(&bytes[rank.rank]), 1}};
    nccl.queue([&] {
          const std::unique_ptr<Transfer> transfer = nccl.start(phase, 1);
          CHECK(transfer && transfer->done());
        })
        .get();
    rank.gpu.synchronize();
    nccl.abort();
    AWAIT(nccl.aborted());
  });
  CHECK(bytes[0] == 'b');
}

TEST(overlapping_sets_take_any_order_of_submission) {
  check_random_tasks(Job(4, GpuTransport::Nccl), on_overlapping_sets);
  check_random_tasks(Job(4, GpuTransport::Mpi), on_overlapping_sets);
}

// Sets with rank 1 are staged. Rank 2 meets a new set, and so comes to the NCCL launch only after
// the staged one. Rank 0 must not queue its NCCL kernel ahead of the staged second phase.
TEST(sets_on_nccl_and_staged_sets_share_a_stream) {
  Job job(4);
  job.settings[1].gpu_transport = GpuTransport::Mpi;
  job.run([](const Rank& rank) {
    Task staged, new_set, over_nccl, on_cpu;
    staged.kind = Kind::Cast;
    staged.exchange = Exchange::Sharded;
    staged.rows = {8};
    new_set.members = {2, 3};
    over_nccl.members = {0, 2};
    on_cpu.on_gpu = false;
    run_singly(rank, {staged, over_nccl});
    // Rank 2 submits last, so the launches take its order.
    if (rank.rank == 2) Started(rank, on_cpu).check();
    std::deque<Started> started;
    uint64_t seed = 0;
    for (Task task : {staged, new_set, over_nccl}) {
      task.seed = ++seed;
      if (task.includes(rank.rank)) started.emplace_back(rank, task, false);
    }
    if (rank.rank != 2) Started(rank, on_cpu).check();
    for (const Started& one : started) one.check();
  });
  check_random_tasks(job, on_overlapping_sets);
}

TEST(cpu_and_gpu_tensors_mix_in_one_job) {
  const auto alternate = [](Task& task, int i) {
    task.on_gpu = i % 2 && task.kind != Kind::Barrier;
  };
  check_random_tasks(Job(3, GpuTransport::Nccl), alternate);
  check_random_tasks(Job(3, GpuTransport::Mpi), alternate);
}

TEST(a_tensor_on_the_cpu_of_one_rank_is_a_mismatch) {
  Job(2).run([](const Rank& rank) {
    Task task;
    task.on_gpu = rank.rank == 0;
    const std::string error = Started(rank, task).error(Failure::Mismatch);
    CHECK_THAT(contains(error, "rank 1 submitted allreduce 'task 0' on the CPU, rank 0 on CUDA"),
               error);
    Started(rank, Task{}).check();
  });
}

TEST(a_nan_on_a_gpu_stops_the_vote_on_every_rank) {
  Job(3).run([](const Rank& rank) {
    Task task;
    task.op = Op::MajorityVote;
    task.rows = {70, 1};
    const auto spoil = [&](Operation& operation, Tensors& tensors) {
      const float nan = NAN;
      if (rank.rank == 2)
        operation.inputs[1] = tensors.add({reinterpret_cast<const char*>(&nan), 4});
    };
    const std::string error = Started(rank, task, true, spoil).error(Failure::NonFinite);
    CHECK_THAT(contains(error, "rank 2 submitted tensor 1 of majority_vote 'task 0'"), error);
    Started(rank, task).check();
  });
}

TEST(a_steady_vote_sends_only_bits_and_allocates_nothing) {
  for (const GpuTransport transport : {GpuTransport::Nccl, GpuTransport::Mpi}) {
    Job(4, transport).run([](const Rank& rank) {
      Task task;
      task.op = Op::MajorityVote;
      task.exchange = Exchange::Sharded;
      task.rows = {4096};
      Started(rank, task).check();
      const Stats before = rank.engine.stats();
      Started(rank, task).check();
      const Stats after = rank.engine.stats();
      CHECK(after.buffer_allocations == before.buffer_allocations);
      // Three quarters of a one-bit ballot and of a two-bit verdict.
      CHECK(after.bytes_sent - after.control_bytes_sent ==
            before.bytes_sent - before.control_bytes_sent + 3 * (4096 / 8) * 3 / 4);
    });
  }
}

// Two of three ranks cast, which is the quorum, and all three get the verdict.
TEST(an_asynchronous_round_waits_for_its_ballots_on_the_gpu) {
  constexpr int64_t kWords = 5;
  const auto vote = [](int rank, int64_t i) {
    return static_cast<int>(i / (1 + 2 * rank) % 3) - 1;
  };
  const auto planes = [&](const std::function<int(int64_t)>& value) {
    return plane_of(kWords, [&](int64_t i) { return value(i) < 0; }) +
           plane_of(kWords, [&](int64_t i) { return value(i) != 0; });
  };
  const std::string right = planes([&](int64_t i) { return vote(1, i) + vote(2, i); });
  for (const GpuTransport transport : {GpuTransport::Nccl, GpuTransport::Mpi}) {
    for (const Exchange exchange : {Exchange::Allgather, Exchange::Sharded}) {
      Job(3, transport).run([&](const Rank& rank) {
        const auto make = [&](Request::Details details) {
          auto operation = std::make_shared<Operation>();
          operation->request.members = RankSet(rank.everyone());
          operation->request.details = std::move(details);
          return operation;
        };
        const OperationPtr verdict = make(VerdictRequest{});
        const OperationPtr ballot = make(BallotRequest{kWords, exchange, 0, 2, 2, "a voter"});
        Tensors none(rank, true), bits(rank, true);
        none.produce(*verdict);
        rank.engine.submit(verdict, true);
        if (rank.rank > 0) {
          void* memory = bits.add(planes([&](int64_t i) { return vote(rank.rank, i); }));
          ballot->bits.ballot = planes_at(static_cast<std::byte*>(memory), kWords, true);
          bits.produce(*ballot);
          rank.engine.submit(ballot, true);
          rank.wait(*ballot);
        }
        rank.wait(*verdict);
        CHECK_THAT(!verdict->results.empty(), verdict->outcome.error());
        CHECK(std::string(none.peek(verdict->results[0].get()), right.size()) == right);
      });
    }
  }
}

}  // namespace
}  // namespace horosign::testing

// The choice between NCCL and staging. test_native_engine.py checks what each one logs.
#include "fake_nccl.h"
#include "kernels/cpu/paths.h"
#include "task.h"

namespace horosign::testing {
namespace {

nccl::Api no_nccl() { throw std::runtime_error("cannot open libnccl.so.2: it is not loaded"); }

void check_route(Job job, bool over_nccl) {
  job.run([&](const Rank& rank) {
    run_singly(rank, {Task{}, Task{}});
    CHECK(fake_nccl::calls("ncclCommInitRankConfig") == (over_nccl ? rank.size : 0));
    CHECK((fake_nccl::calls("ncclSend") > 0) == over_nccl);
  });
}

// It is refused each time, and the job goes on with CPU tensors.
void check_refusal(Job job, const std::string& cause) {
  job.run([&](const Rank& rank) {
    Task task;
    for (const Op op : {Op::Sum, Op::MajorityVote}) {
      task.op = op;
      const std::string error = Started(rank, task).error(Failure::Other);
      CHECK_THAT(contains(error, "HOROSIGN_GPU_TRANSPORT is nccl, but " + cause), error);
    }
    task.on_gpu = false;
    Started(rank, task).check();
  });
}

Job with_a_shared_gpu(GpuTransport transport) {
  Job job(3, transport);
  job.gpus[2] = &FakeGpu::make(job.gpus[1]->uuid());
  return job;
}

TEST(nccl_is_the_default) { check_route(Job(3), true); }

TEST(one_rank_needs_no_nccl) {
  Job job(1, GpuTransport::Nccl);
  job.nccl[0] = no_nccl;
  check_route(job, false);
}

TEST(one_rank_without_nccl_makes_all_stage) {
  Job job(3);
  job.nccl[1] = no_nccl;
  check_route(job, false);
}

TEST(ranks_that_share_a_gpu_stage) { check_route(with_a_shared_gpu(GpuTransport::Auto), false); }

TEST(forcing_mpi_stages_without_a_warning) {
  check_route(Job(3, GpuTransport::Mpi), false);
  check_route(with_a_shared_gpu(GpuTransport::Mpi), false);
}

TEST(forcing_nccl_leaves_a_shared_gpu_to_nccl) {
  check_route(with_a_shared_gpu(GpuTransport::Nccl), true);
}

Job over_zeromq(std::vector<std::string> hosts, GpuTransport transport, bool has_secret) {
  Job job(3, transport);
  for (Settings& settings : job.settings) {
    settings.hosts = hosts;
    settings.addresses.assign(3, "an address");
    settings.encrypts = has_secret;
  }
  return job;
}

TEST(over_zeromq_nccl_stays_inside_a_host) {
  for (const bool has_secret : {false, true}) {
    check_route(over_zeromq({"a", "a", "a"}, GpuTransport::Auto, has_secret), true);
    check_route(over_zeromq({"a", "b", "a"}, GpuTransport::Auto, has_secret), false);
  }
}

TEST(over_zeromq_nccl_crosses_hosts_if_it_is_asked_for_and_there_is_no_secret) {
  check_route(over_zeromq({"a", "a", "b"}, GpuTransport::Nccl, false), true);
  check_refusal(over_zeromq({"a", "a", "b"}, GpuTransport::Nccl, true),
                "HOROSIGN_SECRET is set, and NCCL would send in the clear");
}

TEST(over_mpi_nccl_crosses_hosts) {
  Job job(3);
  for (Settings& settings : job.settings) settings.hosts = {"a", "b", "c"};
  check_route(job, true);
}

// Ranks 0 and 1 share a host, with an engine of its own. While rank 0 is in a kernel of that
// engine, it exchanges with rank 2 on another host, as under voters="hosts". Returns the overlaps.
int overlaps_of_two_engines(GpuTransport transport) {
  Job job(3, transport);
  for (Settings& settings : job.settings) settings.hosts = {"a", "a", "b"};
  FakeNetwork inside(3);
  std::atomic<bool> is_over{false};
  std::atomic<int> overlaps{0};
  job.run([&](const Rank& rank) {
    Task mean, ballot;
    mean.members = {0, 1};
    ballot.members = {0, 2};
    ballot.nccl_is_taken = rank.rank == 0;  // One rank's word is enough.
    if (ballot.includes(rank.rank)) Started(rank, ballot).check();
    if (rank.rank == 2) return Started(rank, ballot).check();

    Settings settings = job.settings[rank.rank];
    settings.only = mean.members;
    Engine inner(settings, inside.transport(rank.rank), cpu::portable_kernels(), fake_nccl::api);
    const Rank mate{rank.rank, rank.size, inner, rank.gpu};
    Started(mate, mean).check();
    const Started held(mate, mean, true, [&](Operation&, Tensors& tensors) {
      if (rank.rank == 1) tensors.gate = [&] { return is_over.load(); };
    });
    if (rank.rank == 0) {
      AWAIT(fake_nccl::is_at_work(rank.gpu));
      Started(rank, ballot).check();
      overlaps = fake_nccl::take_overlaps();
      is_over = true;
    }
    held.check();
    inner.close([] {});
  });
  return overlaps;
}

TEST(a_gpu_serves_one_communicator_at_a_time_unless_nccl_is_demanded) {
  CHECK(overlaps_of_two_engines(GpuTransport::Auto) == 0);
  CHECK(overlaps_of_two_engines(GpuTransport::Nccl) > 0);
}

TEST(ranks_that_have_used_nccl_stage_once_it_is_taken) {
  Job(2).run([](const Rank& rank) {
    Task task;
    run_singly(rank, {task});
    Task barrier;
    barrier.kind = Kind::Barrier, barrier.on_gpu = false, barrier.rows = {};
    run_singly(rank, {barrier});
    const int calls = fake_nccl::calls("ncclGroupEnd");
    task.nccl_is_taken = rank.rank == 1;
    run_singly(rank, {task, task});
    CHECK(calls > 0 && fake_nccl::calls("ncclGroupEnd") == calls);
  });
}

TEST(forcing_nccl_where_it_cannot_serve_is_an_error) {
  Job lacking(3, GpuTransport::Nccl), divided(3, GpuTransport::Nccl);
  lacking.nccl[2] = no_nccl;
  check_refusal(lacking, "rank 2 has no NCCL (cannot open libnccl.so.2");
  divided.settings[1].gpu_transport = GpuTransport::Mpi;
  check_refusal(divided, "rank 1 has it set to mpi");
}

}  // namespace
}  // namespace horosign::testing

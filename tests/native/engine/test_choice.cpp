// The choice between NCCL and staging. tests/test_native_engine.py checks what each one logs.
#include "fake_nccl.h"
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

Job with_a_secret(std::vector<std::string> hosts, GpuTransport transport) {
  Job job(3, transport);
  for (Settings& settings : job.settings) {
    settings.hosts = hosts;
    settings.addresses.assign(3, "an address");
    settings.encrypts = true;
  }
  return job;
}

TEST(a_secret_keeps_nccl_inside_a_host) {
  check_route(with_a_secret({"a", "a", "a"}, GpuTransport::Auto), true);
  check_route(with_a_secret({"a", "b", "a"}, GpuTransport::Auto), false);
  check_refusal(with_a_secret({"a", "a", "b"}, GpuTransport::Nccl),
                "HOROSIGN_SECRET is set, and NCCL would send in the clear");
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

#include "job.h"

#include <numeric>

#include "fake_nccl.h"
#include "kernels/cpu/paths.h"

namespace horosign::testing {
namespace {

Engine::Interrupt within_a_minute(std::string what) {
  return [what, began = Clock::now()] { CHECK_THAT(seconds_since(began) < 60, what + " hangs."); };
}

}  // namespace

void Rank::wait(const Operation& operation) const {
  engine.wait(operation, within_a_minute(operation.request.name));
  CHECK(operation.done);
}

std::vector<int> Rank::everyone() const {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

Job::Job(int size, GpuTransport transport) : settings(size), nccl(size, fake_nccl::api) {
  for (int rank = 0; rank < size; ++rank) {
    settings[rank].rank = rank;
    settings[rank].hosts.assign(size, "node");
    settings[rank].gpu_transport = transport;
    settings[rank].log_time = false;
    gpus.push_back(&FakeGpu::make("GPU " + std::to_string(rank)));
  }
}

void Job::run(const std::function<void(const Rank&)>& program, bool ends_in_fault) {
  const int size = static_cast<int>(settings.size());
  FakeNetwork network(size);
  if (setting("OVER_ZMQ", 0) && !loopback_) loopback_.emplace(size).connect();
  ++runs_;
  std::vector<std::unique_ptr<Engine>> engines(size);
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      auto transport = loopback_ ? loopback_->channel(rank, runs_) : network.transport(rank);
      engines[rank] = std::make_unique<Engine>(settings[rank], std::move(transport),
                                               cpu::portable_kernels(), nccl[rank]);
      Engine& engine = *engines[rank];
      program({rank, size, engine, *gpus[rank]});
      engine.close(within_a_minute("close"));
      const std::optional<Abort> fault = engine.fault();
      CHECK_THAT(fault.has_value() == ends_in_fault, fault ? fault->error : "There was no fault.");
    });
  }
  for (std::thread& thread : threads) thread.join();
  // Before the engines are destroyed, which after a fault they never are in Python.
  CHECK(ends_in_fault || (network.is_empty() && fake_nccl::communicators() == 0));
  CHECK_THAT(fake_nccl::take_overlaps() == 0, "Two communicators were at work on one GPU.");
  fake_nccl::reset();
  AWAIT(fake_nccl::communicators() == 0);
  engines.clear();
  for (FakeGpu* gpu : gpus) CHECK(gpu->resources() == 0);
}

}  // namespace horosign::testing

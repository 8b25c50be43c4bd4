// Real engines on ranks that are threads.
#pragma once

#include "engine/engine.h"
#include "fake_gpu.h"
#include "fake_network.h"
#include "loopback.h"

namespace horosign::testing {

struct Rank {
  int rank, size;
  Engine& engine;
  FakeGpu& gpu;

  // Fails the test if the operation has not ended within a minute.
  void wait(const Operation& operation) const;
  std::vector<int> everyone() const;
};

// Each rank has a GPU of its own and finds NCCL, unless a test changes that before `run`. The
// engines talk over a FakeNetwork, or over ZeroMQ if the variable OVER_ZMQ is 1.
struct Job {
  explicit Job(int size, GpuTransport transport = GpuTransport::Auto);

  // Builds new engines, calls `program` on a thread for each rank, and closes them. Checks that
  // nothing is left behind, and that there is a fault on all ranks if `ends_in_fault`, else none.
  void run(const std::function<void(const Rank&)>& program, bool ends_in_fault = false);

  std::vector<Settings> settings;
  std::vector<FakeGpu*> gpus;
  std::vector<NcclFinder> nccl;

 private:
  std::optional<Loopback> loopback_;  // It lasts from run to run, as a process's mesh does.
  uint64_t runs_ = 0;
};

}  // namespace horosign::testing

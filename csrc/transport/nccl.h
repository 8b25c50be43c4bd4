// The transport over an NCCL communicator of horosign's own.
#pragma once

#include <atomic>
#include <future>

#include "transport/gpu_stream.h"
#include "transport/nccl_api.h"

namespace horosign {

template <typename Future>
bool is_ready(const Future& future, std::chrono::microseconds patience = {}) {
  return future.wait_for(patience) == std::future_status::ready;
}

// Every member must make the same calls in the same order. NCCL connects two ranks at their first
// use of each route, and blocks until both have come. So one thread may make the calls that move
// bytes while another, which must stay free, uses `check` and `abort`.
class NcclTransport final : public Transport, private Builtins {
 public:
  // Starts to connect `ranks`, which ascend and hold this rank at `position`.
  NcclTransport(const nccl::Api& api, const GpuStream& stream, const nccl::UniqueId& id,
                std::vector<int> ranks, int position);
  ~NcclTransport() override { abort(); }

  // Nothing else may be called until this has returned true.
  bool connected();

  std::unique_ptr<Transfer> start(const Round& round, Tag tag) override;
  Builtins* builtins() override { return this; }
  void check() override;
  // Starts to end the calls and kernels that wait for a peer, and to free the communicator.
  void abort();
  bool aborted() const { return !aborting_.valid() || is_ready(aborting_); }

 private:
  class Communicator;
  class Call;

  void allgather(const void* input, void* output, size_t bytes_each) override;
  void broadcast(void* data, size_t bytes, int root_position) override;
  bool reduces(DType dtype, ReduceOp op) const override;
  void allreduce(const void* input, void* output, int64_t numel, DType dtype, ReduceOp op) override;

  int position_of(int rank) const;

  nccl::Api api_;
  const GpuStream& stream_;
  std::vector<int> ranks_;
  int position_;
  // Shared, so that it keeps an exception until `abort`, for the reason given in worker.h.
  std::shared_future<std::shared_ptr<Communicator>> connecting_;
  std::shared_ptr<Communicator> comm_;
  std::atomic<bool> given_up_{false};
  std::future<void> aborting_;
};

}  // namespace horosign

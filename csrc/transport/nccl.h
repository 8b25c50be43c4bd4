// The transport over an NCCL communicator of horosign's own.
#pragma once

#include <future>

#include "transport/gpu_stream.h"
#include "transport/nccl_communicator.h"

namespace horosign {

template <typename Future>
bool is_ready(const Future& future, std::chrono::microseconds patience = {}) {
  return future.wait_for(patience) == std::future_status::ready;
}

// Every member must make the same calls in the same order. NCCL connects two ranks at their first
// use of each route, and launches nothing until both have come. So the calls that move bytes are
// made in a job given to `queue`, while the caller stays free to `check` and `abort`.
class NcclTransport final : public Transport, private Builtins {
 public:
  // Starts to connect `ranks`, which ascend and hold this rank at `position`.
  NcclTransport(const nccl::Api& api, const GpuStream& stream, const nccl::UniqueId& id,
                std::vector<int> ranks, int position);
  ~NcclTransport() override { abort(); }

  // Nothing may be queued until this has returned true.
  bool connected();
  // Runs `job` on the communicator's thread. The one before must have ended.
  std::future<void> queue(std::function<void()> job) { return comm_->start(std::move(job)); }

  std::unique_ptr<Transfer> start(const Round& round, Tag tag) override;
  Builtins* builtins() override { return this; }
  void check() override { comm_->check(); }
  // Starts to end the calls and kernels that wait for a peer, and to free the communicator.
  void abort();
  bool aborted() const { return !aborting_.valid() || is_ready(aborting_); }

 private:
  void allgather(const void* input, void* output, size_t bytes_each) override;
  void broadcast(void* data, size_t bytes, int root_position) override;
  bool reduces(DType dtype, ReduceOp op) const override;
  void allreduce(const void* input, void* output, int64_t numel, DType dtype, ReduceOp op) override;

  int position_of(int rank) const;
  // Makes one group of the round, and returns what ncclGroupEnd does.
  nccl::Result post(const Round& round, nccl::Comm comm) const;

  nccl::Api api_;
  const GpuStream& stream_;
  std::vector<int> ranks_;
  int position_;
  std::shared_ptr<NcclCommunicator> comm_;  // Shared with the thread that aborts it.
  std::shared_future<void> connecting_;
  std::future<void> aborting_;
};

}  // namespace horosign

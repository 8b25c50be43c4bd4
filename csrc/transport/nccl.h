// The transport over an NCCL communicator of horosign's own.
#pragma once

#include <algorithm>
#include <deque>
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
//
// NCCL does not tell how far a call has got, so a slow link would look like a dead one. A large
// transfer is therefore cut into calls of about `slice_bytes`, each with an event behind it.
class NcclTransport final : public Transport, private Builtins {
 public:
  // Starts to connect `ranks`, which ascend and hold this rank at `position`.
  NcclTransport(const nccl::Api& api, const GpuStream& stream, const nccl::UniqueId& id,
                std::vector<int> ranks, int position, size_t slice_bytes);
  ~NcclTransport() override { abort(); }

  // Nothing may be queued until this has returned true.
  bool connected();
  // Runs `job` on the communicator's thread. The one before must have ended.
  std::future<void> queue(std::function<void()> job) { return comm_->start(std::move(job)); }

  std::unique_ptr<Transfer> start(const Phase& phase, Tag tag) override;
  Builtins* builtins() override { return this; }
  void check() override { comm_->check(); }
  // Whether the device has finished a call since this was last asked.
  bool has_progressed();
  // Starts to end the calls and kernels that wait for a peer, and to free the communicator.
  void abort();
  bool aborted() const { return !aborting_.valid() || is_ready(aborting_); }

 private:
  // NCCL's allgather fills one block, and so cannot be cut into slices.
  bool gathers(size_t bytes_each) const override { return bytes_each <= slice_bytes_each(); }
  void allgather(const void* input, void* output, size_t bytes_each) override;
  void broadcast(void* data, size_t bytes, int root_position) override;
  bool reduces(DType dtype, ReduceOp op) const override;
  void allreduce(const void* input, void* output, int64_t numel, DType dtype, ReduceOp op) override;

  int position_of(int rank) const;
  size_t slice_bytes_each() const {
    return std::max<size_t>(slice_bytes_ / (ranks_.size() - 1), 1);
  }
  void call(const char* name, const std::function<nccl::Result(nccl::Comm)>& function);
  // Makes one group of the phase, and returns what ncclGroupEnd does.
  nccl::Result post(const Phase& phase, nccl::Comm comm) const;

  nccl::Api api_;
  const GpuStream& stream_;
  std::vector<int> ranks_;
  int position_;
  size_t slice_bytes_;
  std::mutex fences_mutex_;
  std::deque<Fence> fences_;  // Behind the calls that have not been seen to end, oldest first.
  std::shared_ptr<NcclCommunicator> comm_;  // Shared with the thread that aborts it.
  std::shared_future<void> connecting_;
  std::future<void> aborting_;
};

}  // namespace horosign

// A non-blocking NCCL communicator, and the rules by which threads may use it.
#pragma once

#include <atomic>
#include <functional>

#include "kernels/gpu.h"
#include "transport/nccl_api.h"
#include "transport/worker.h"

namespace horosign {

// NCCL takes one call at a time on a communicator, an abort included. A call that needs a peer
// returns ncclInProgress and goes on in a thread of NCCL's, which an abort can end.
//
// Older NCCLs, 2.20 among them, keep that work in the calling thread's own variables until the next
// call on the same communicator. So each has a thread that serves no other, and outlives the abort.
class NcclCommunicator {
 public:
  NcclCommunicator(const nccl::Api& api, Gpu& gpu) : api_(api), gpu_(gpu) {}

  // Runs `job` on that thread. The one before must have ended.
  std::future<void> start(std::function<void()> job) { return thread_.start(std::move(job)); }

  // For such jobs only. Both return once NCCL is no longer in progress, and so has put its kernel
  // on the stream, and throw if it fails or is given up first.
  void connect(const nccl::UniqueId& id, int size, int position);
  void call(const char* name, const std::function<nccl::Result(nccl::Comm)>& function);

  // Throws if a transfer has failed in the background. It never waits.
  void check();
  // Makes the call in progress throw, and all later ones.
  void give_up() { given_up_ = true; }
  // After `give_up`: waits for that call, ends the kernels, and frees the communicator.
  void abort() noexcept;

 private:
  nccl::Result state() const;
  void require_wanted() const;

  const nccl::Api api_;
  Gpu& gpu_;
  std::atomic<bool> given_up_{false};
  std::mutex calling_;  // Guards the handle, and is held from a call until its progress has ended.
  nccl::Comm handle_ = nullptr;
  // NCCL keeps a call's error, and `check` may find it before the caller has passed it on.
  const char* blamed_ = "an NCCL transfer";
  Worker thread_;  // Last, so that it ends before what it uses.
};

}  // namespace horosign

#include "transport/nccl_communicator.h"

#include <optional>
#include <utility>

#include "transport/gpu_stream.h"

namespace horosign {
namespace {

// Among ranks that are connected, a call is in progress only while NCCL starts a thread and a
// kernel. One that takes longer is waiting for a peer.
constexpr std::chrono::microseconds kLaunchTime{1000}, kPeerPause{200};

}  // namespace

void NcclCommunicator::connect(const nccl::UniqueId& id, int size, int position) {
  call("ncclCommInitRankConfig", [&](nccl::Comm) {
    nccl::Config config;
    config.blocking = 0;
    // It gives the handle at once, so a start-up that fails or never ends can be aborted too.
    return api_.CommInitRankConfig(&handle_, size, id, position, &config);
  });
}

void NcclCommunicator::call(const char* name,
                            const std::function<nccl::Result(nccl::Comm)>& function) {
  using Clock = std::chrono::steady_clock;
  const std::lock_guard lock(calling_);
  require_wanted();
  const OnGpu current(gpu_);
  nccl::Result result = function(handle_);
  for (const Clock::time_point began = Clock::now(); result == nccl::kInProgress;) {
    require_wanted();
    if (Clock::now() - began < kLaunchTime) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kPeerPause);
    }
    result = state();
  }
  if (result != nccl::kSuccess) blamed_ = name;
  api_.require(result, name, handle_);
}

void NcclCommunicator::check() {
  // A call that holds the lock is watching the state itself.
  const std::unique_lock lock(calling_, std::try_to_lock);
  if (!lock || !handle_ || given_up_) return;
  const nccl::Result result = state();
  if (result != nccl::kInProgress) api_.require(result, blamed_, handle_);
}

// Unlike ncclCommDestroy, aborting waits for no work. Ours is finished or given up by then.
void NcclCommunicator::abort() noexcept {
  const std::lock_guard lock(calling_);
  if (!handle_) return;
  std::optional<OnGpu> current;
  try {
    current.emplace(gpu_);
  } catch (const std::exception&) {
    // The device has failed, but NCCL still has threads and sockets to close.
  }
  // This one call blocks on a non-blocking communicator too, and leaves no handle to poll.
  api_.CommAbort(std::exchange(handle_, nullptr));
}

nccl::Result NcclCommunicator::state() const {
  nccl::Result result = nccl::kSuccess;
  api_.require(api_.CommGetAsyncError(handle_, &result), "ncclCommGetAsyncError", handle_);
  return result;
}

void NcclCommunicator::require_wanted() const {
  if (given_up_) throw std::runtime_error("the NCCL communicator was aborted");
}

}  // namespace horosign

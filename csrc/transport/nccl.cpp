#include "transport/nccl.h"

#include <algorithm>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

namespace horosign {
namespace {

std::optional<nccl::DataType> nccl_type(DType dtype) {
  switch (dtype) {
    case DType::Float32:
      return nccl::kFloat32;
    case DType::Float16:
      return nccl::kFloat16;
    case DType::BFloat16:
      return nccl::kBfloat16;
    case DType::Float64:
      return nccl::kFloat64;
    case DType::UInt8:
      return nccl::kUint8;
    case DType::Int8:
      return nccl::kInt8;
    case DType::Int32:
      return nccl::kInt32;
    case DType::Int64:
      return nccl::kInt64;
    default:
      return std::nullopt;
  }
}

// Unlike that of std::async, this future can be dropped while its thread is stuck.
template <typename Job>
auto on_own_thread(Job job) {
  std::packaged_task<decltype(job())()> task(std::move(job));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

}  // namespace

class NcclTransport::Communicator {
 public:
  Communicator(const nccl::Api& api, Gpu& gpu, const nccl::UniqueId& id, int size, int position)
      : api_(api), gpu_(gpu) {
    const OnGpu current(gpu);
    api.require(api.CommInitRank(&handle, size, id, position), "ncclCommInitRank");
  }
  Communicator(const Communicator&) = delete;
  ~Communicator() { abort(); }

  // Unlike ncclCommDestroy, aborting waits for no work. Ours is finished or given up by then.
  void abort() noexcept {
    if (std::exchange(aborted_, true)) return;
    // A call gets time to return before its communicator is freed. One that takes longer is
    // waiting for a peer, and only the abort can end it.
    const std::unique_lock lock(calling,
                                std::chrono::system_clock::now() + std::chrono::seconds(1));
    std::optional<OnGpu> current;
    try {
      current.emplace(gpu_);
    } catch (const std::exception&) {
      // The device has failed, but NCCL still has threads and sockets to close.
    }
    api_.CommAbort(handle);
  }

  nccl::Comm handle = nullptr;
  std::timed_mutex calling;

 private:
  const nccl::Api api_;
  Gpu& gpu_;
  bool aborted_ = false;
};

// The time during which a thread may pass `comm` to NCCL.
class NcclTransport::Call {
 public:
  explicit Call(const NcclTransport& transport)
      : comm(transport.comm_->handle),
        lock_(transport.comm_->calling),
        current_(transport.stream_.gpu) {
    if (transport.given_up_) throw std::runtime_error("the NCCL communicator was aborted");
  }

  const nccl::Comm comm;

 private:
  std::lock_guard<std::timed_mutex> lock_;
  OnGpu current_;
};

NcclTransport::NcclTransport(const nccl::Api& api, const GpuStream& stream,
                             const nccl::UniqueId& id, std::vector<int> ranks, int position)
    : api_(api), stream_(stream), ranks_(std::move(ranks)), position_(position) {
  // ncclCommInitRank blocks until every member has called it. On a thread of its own it leaves
  // the engine free to answer its peers, and to give up on one that has died.
  const int size = static_cast<int>(ranks_.size());
  connecting_ = on_own_thread([api, &gpu = stream.gpu, id, size, position] {
    return std::make_shared<Communicator>(api, gpu, id, size, position);
  });
}

bool NcclTransport::connected() {
  if (connecting_.valid() && is_ready(connecting_)) {
    comm_ = connecting_.get();
    connecting_ = {};
  }
  return comm_ != nullptr;
}

// ncclCommAbort waits for the whole device, which another communicator's kernel may be holding,
// and can wait for the other ranks of this host. So each runs on a thread of its own.
void NcclTransport::abort() {
  if (given_up_.exchange(true)) return;
  aborting_ = on_own_thread([comm = comm_, connecting = std::move(connecting_)]() mutable {
    if (comm) comm->abort();
    connecting = {};  // A communicator that arrives after all is aborted as it is dropped.
  });
}

int NcclTransport::position_of(int rank) const {
  return static_cast<int>(std::lower_bound(ranks_.begin(), ranks_.end(), rank) - ranks_.begin());
}

std::unique_ptr<Transfer> NcclTransport::start(const Round& round, Tag) {
  const Call call(*this);
  api_.require(api_.GroupStart(), "ncclGroupStart");
  // The group must be closed even after a failure, or it would swallow this thread's later calls.
  nccl::Result sent = nccl::kSuccess, received = nccl::kSuccess;
  for (const Message& message : round.sends) {
    if (sent != nccl::kSuccess) break;
    sent = api_.Send(message.data, message.bytes, nccl::kUint8, position_of(message.peer),
                     call.comm, stream_.handle);
  }
  for (const Message& message : round.receives) {
    if (sent != nccl::kSuccess || received != nccl::kSuccess) break;
    received = api_.Recv(message.data, message.bytes, nccl::kUint8, position_of(message.peer),
                         call.comm, stream_.handle);
  }
  const nccl::Result ended = api_.GroupEnd();
  api_.require(sent, "ncclSend", call.comm);
  api_.require(received, "ncclRecv", call.comm);
  api_.require(ended, "ncclGroupEnd", call.comm);
  traffic.count(round);
  return nullptr;
}

void NcclTransport::check() {
  if (!comm_ || given_up_) return;
  const nccl::Comm comm = comm_->handle;
  nccl::Result state = nccl::kSuccess;
  api_.require(api_.CommGetAsyncError(comm, &state), "ncclCommGetAsyncError", comm);
  if (state != nccl::kInProgress) api_.require(state, "an NCCL transfer", comm);
}

// NCCL does not tell what its own collectives send, so they are counted as rings.

void NcclTransport::allgather(const void* input, void* output, size_t bytes_each) {
  const Call call(*this);
  api_.require(api_.AllGather(input, output, bytes_each, nccl::kUint8, call.comm, stream_.handle),
               "ncclAllGather", call.comm);
  traffic.bytes_sent += bytes_each * (ranks_.size() - 1);
  traffic.bytes_received += bytes_each * (ranks_.size() - 1);
}

void NcclTransport::broadcast(void* data, size_t bytes, int root_position) {
  const Call call(*this);
  api_.require(
      api_.Broadcast(data, data, bytes, nccl::kUint8, root_position, call.comm, stream_.handle),
      "ncclBroadcast", call.comm);
  if ((position_ + 1) % static_cast<int>(ranks_.size()) != root_position) {
    traffic.bytes_sent += bytes;
  }
  if (position_ != root_position) traffic.bytes_received += bytes;
}

// NCCL's minimum and maximum do not promise to pass a NaN on.
bool NcclTransport::reduces(DType dtype, ReduceOp op) const {
  return nccl_type(dtype) && (op == ReduceOp::Sum || op == ReduceOp::Product);
}

void NcclTransport::allreduce(const void* input, void* output, int64_t numel, DType dtype,
                              ReduceOp op) {
  const Call call(*this);
  api_.require(
      api_.AllReduce(input, output, numel, *nccl_type(dtype),
                     op == ReduceOp::Sum ? nccl::kSum : nccl::kProd, call.comm, stream_.handle),
      "ncclAllReduce", call.comm);
  const size_t bytes = 2 * numel * element_bytes(dtype) * (ranks_.size() - 1) / ranks_.size();
  traffic.bytes_sent += bytes;
  traffic.bytes_received += bytes;
}

}  // namespace horosign

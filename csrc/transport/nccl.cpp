#include "transport/nccl.h"

#include <algorithm>
#include <map>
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

// Both ends list a pair's messages in the same order, so both cut them at the same places.
std::vector<Phase> slices_of(const Phase& phase, size_t bytes_each) {
  std::vector<Phase> slices;
  for (const auto direction : {&Phase::sends, &Phase::receives}) {
    std::map<int, size_t> placed;  // By peer.
    for (const Message& message : phase.*direction) {
      size_t& at = placed[message.peer];
      for (size_t done = 0, bytes; done < message.bytes; done += bytes, at += bytes) {
        bytes = std::min(message.bytes - done, bytes_each - at % bytes_each);
        if (slices.size() == at / bytes_each) slices.emplace_back();
        (slices[at / bytes_each].*direction)
            .push_back({message.peer, static_cast<char*>(message.data) + done, bytes});
      }
    }
  }
  return slices;
}

}  // namespace

NcclTransport::NcclTransport(const nccl::Api& api, const GpuStream& stream,
                             const nccl::UniqueId& id, std::vector<int> ranks, int position,
                             size_t slice_bytes)
    : api_(api),
      stream_(stream),
      ranks_(std::move(ranks)),
      position_(position),
      slice_bytes_(slice_bytes),
      comm_(std::make_shared<NcclCommunicator>(api, stream.gpu)) {
  const int size = static_cast<int>(ranks_.size());
  connecting_ = queue([&comm = *comm_, id, size, position] { comm.connect(id, size, position); });
}

bool NcclTransport::connected() {
  if (!is_ready(connecting_)) return false;
  connecting_.get();
  return true;
}

// ncclCommAbort waits for the whole device, which another communicator's kernel may be holding,
// and can wait for the other ranks of this host. So each runs on a thread of its own. The
// communicator's would not do: CUDA blocks it when the stream is full behind a stuck kernel.
void NcclTransport::abort() {
  if (aborting_.valid()) return;
  comm_->give_up();
  std::packaged_task<void()> task([comm = comm_]() mutable { std::exchange(comm, {})->abort(); });
  // Unlike that of std::async, this future can be dropped while its thread is stuck.
  aborting_ = task.get_future();
  std::thread(std::move(task)).detach();
}

void NcclTransport::call(const char* name,
                         const std::function<nccl::Result(nccl::Comm)>& function) {
  comm_->call(name, function);
  Fence behind(stream_.gpu, stream_.handle);
  const std::lock_guard lock(fences_mutex_);
  fences_.push_back(std::move(behind));
}

bool NcclTransport::has_progressed() {
  const std::lock_guard lock(fences_mutex_);
  const size_t before = fences_.size();
  while (!fences_.empty() && fences_.front().done()) fences_.pop_front();
  return fences_.size() < before;
}

int NcclTransport::position_of(int rank) const {
  return static_cast<int>(std::lower_bound(ranks_.begin(), ranks_.end(), rank) - ranks_.begin());
}

nccl::Result NcclTransport::post(const Phase& phase, nccl::Comm comm) const {
  api_.require(api_.GroupStart(), "ncclGroupStart");
  // Inside a group nothing has begun that could be waited for.
  const auto posted = [](nccl::Result result) {
    return result == nccl::kInProgress ? nccl::kSuccess : result;
  };
  // The group must be closed even after a failure, or it would swallow this thread's later calls.
  nccl::Result sent = nccl::kSuccess, received = nccl::kSuccess;
  for (const Message& message : phase.sends) {
    if (sent != nccl::kSuccess) break;
    sent = posted(api_.Send(message.data, message.bytes, nccl::kUint8, position_of(message.peer),
                            comm, stream_.handle));
  }
  for (const Message& message : phase.receives) {
    if (sent != nccl::kSuccess || received != nccl::kSuccess) break;
    received = posted(api_.Recv(message.data, message.bytes, nccl::kUint8,
                                position_of(message.peer), comm, stream_.handle));
  }
  const nccl::Result ended = api_.GroupEnd();
  api_.require(sent, "ncclSend", comm);
  api_.require(received, "ncclRecv", comm);
  return ended;
}

std::unique_ptr<Transfer> NcclTransport::start(const Phase& phase, Tag) {
  for (const Phase& slice : slices_of(phase, slice_bytes_each())) {
    call("ncclGroupEnd", [&](nccl::Comm comm) { return post(slice, comm); });
  }
  traffic.count(phase);
  return std::make_unique<AlreadyDone>();
}

// NCCL does not tell what its own collectives send, so they are counted as rings.

void NcclTransport::allgather(const void* input, void* output, size_t bytes_each) {
  call("ncclAllGather", [&](nccl::Comm comm) {
    return api_.AllGather(input, output, bytes_each, nccl::kUint8, comm, stream_.handle);
  });
  traffic.bytes_sent += bytes_each * (ranks_.size() - 1);
  traffic.bytes_received += bytes_each * (ranks_.size() - 1);
}

void NcclTransport::broadcast(void* data, size_t bytes, int root_position) {
  for (size_t done = 0; done < bytes; done += slice_bytes_) {
    char* slice = static_cast<char*>(data) + done;
    call("ncclBroadcast", [&](nccl::Comm comm) {
      return api_.Broadcast(slice, slice, std::min(bytes - done, slice_bytes_), nccl::kUint8,
                            root_position, comm, stream_.handle);
    });
  }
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
  const size_t width = element_bytes(dtype), total = numel * width;
  for (size_t done = 0; done < total; done += slice_bytes_) {
    call("ncclAllReduce", [&](nccl::Comm comm) {
      return api_.AllReduce(static_cast<const char*>(input) + done,
                            static_cast<char*>(output) + done,
                            std::min(total - done, slice_bytes_) / width, *nccl_type(dtype),
                            op == ReduceOp::Sum ? nccl::kSum : nccl::kProd, comm, stream_.handle);
    });
  }
  const size_t bytes = 2 * total * (ranks_.size() - 1) / ranks_.size();
  traffic.bytes_sent += bytes;
  traffic.bytes_received += bytes;
}

}  // namespace horosign

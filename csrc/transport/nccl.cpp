#include "transport/nccl.h"

#include <algorithm>
#include <optional>
#include <thread>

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

}  // namespace

NcclTransport::NcclTransport(const nccl::Api& api, const GpuStream& stream,
                             const nccl::UniqueId& id, std::vector<int> ranks, int position)
    : api_(api), stream_(stream), ranks_(std::move(ranks)), position_(position) {
  // ncclCommInitRank blocks until every member has called it. On a thread of its own it leaves
  // the engine free to answer its peers, and to give up on one that has died.
  const int size = static_cast<int>(ranks_.size());
  std::packaged_task<Communicator()> connect([api, &gpu = stream.gpu, id, size, position] {
    const OnGpu current(gpu);
    nccl::Comm comm = nullptr;
    api.require(api.CommInitRank(&comm, size, id, position), "ncclCommInitRank");
    // Unlike ncclCommDestroy, aborting waits for no work. Ours is finished or given up by then.
    return Communicator(comm, api.CommAbort);
  });
  connecting_ = connect.get_future();
  std::thread(std::move(connect)).detach();
}

bool NcclTransport::connected() {
  if (connecting_.valid() &&
      connecting_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    comm_ = connecting_.get();
  }
  return comm_ != nullptr;
}

int NcclTransport::position_of(int rank) const {
  return static_cast<int>(std::lower_bound(ranks_.begin(), ranks_.end(), rank) - ranks_.begin());
}

std::unique_ptr<Transfer> NcclTransport::start(const Round& round, Tag) {
  const OnGpu current(stream_.gpu);
  api_.require(api_.GroupStart(), "ncclGroupStart");
  // The group must be closed even after a failure, or it would swallow this thread's later calls.
  nccl::Result sent = nccl::kSuccess, received = nccl::kSuccess;
  for (const Message& message : round.sends) {
    if (sent != nccl::kSuccess) break;
    sent = api_.Send(message.data, message.bytes, nccl::kUint8, position_of(message.peer),
                     comm_.get(), stream_.handle);
  }
  for (const Message& message : round.receives) {
    if (sent != nccl::kSuccess || received != nccl::kSuccess) break;
    received = api_.Recv(message.data, message.bytes, nccl::kUint8, position_of(message.peer),
                         comm_.get(), stream_.handle);
  }
  const nccl::Result ended = api_.GroupEnd();
  api_.require(sent, "ncclSend", comm_.get());
  api_.require(received, "ncclRecv", comm_.get());
  api_.require(ended, "ncclGroupEnd", comm_.get());
  traffic.count(round);
  return nullptr;
}

void NcclTransport::check() {
  if (!comm_) return;
  nccl::Result state = nccl::kSuccess;
  api_.require(api_.CommGetAsyncError(comm_.get(), &state), "ncclCommGetAsyncError", comm_.get());
  if (state != nccl::kInProgress) api_.require(state, "an NCCL transfer", comm_.get());
}

// NCCL does not tell what its own collectives send, so they are counted as rings.

void NcclTransport::allgather(const void* input, void* output, size_t bytes_each) {
  const OnGpu current(stream_.gpu);
  api_.require(api_.AllGather(input, output, bytes_each, nccl::kUint8, comm_.get(), stream_.handle),
               "ncclAllGather", comm_.get());
  traffic.bytes_sent += bytes_each * (ranks_.size() - 1);
  traffic.bytes_received += bytes_each * (ranks_.size() - 1);
}

void NcclTransport::broadcast(void* data, size_t bytes, int root_position) {
  const OnGpu current(stream_.gpu);
  api_.require(
      api_.Broadcast(data, data, bytes, nccl::kUint8, root_position, comm_.get(), stream_.handle),
      "ncclBroadcast", comm_.get());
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
  const OnGpu current(stream_.gpu);
  api_.require(
      api_.AllReduce(input, output, numel, *nccl_type(dtype),
                     op == ReduceOp::Sum ? nccl::kSum : nccl::kProd, comm_.get(), stream_.handle),
      "ncclAllReduce", comm_.get());
  const size_t bytes = 2 * numel * element_bytes(dtype) * (ranks_.size() - 1) / ranks_.size();
  traffic.bytes_sent += bytes;
  traffic.bytes_received += bytes;
}

}  // namespace horosign

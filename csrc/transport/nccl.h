// The transport over an NCCL communicator of horosign's own.
#pragma once

#include <future>

#include "transport/gpu_stream.h"
#include "transport/nccl_api.h"

namespace horosign {

// Every member must make the same calls in the same order.
class NcclTransport final : public Transport, private Builtins {
 public:
  // Starts to connect `ranks`, which ascend and hold this rank at `position`.
  NcclTransport(const nccl::Api& api, const GpuStream& stream, const nccl::UniqueId& id,
                std::vector<int> ranks, int position);

  // Nothing else may be called until this has returned true.
  bool connected();

  std::unique_ptr<Transfer> start(const Round& round, Tag tag) override;
  Builtins* builtins() override { return this; }
  void check() override;
  // Ends the kernels that wait for a peer, so that the stream can drain.
  void abort() { comm_.reset(); }

 private:
  using Communicator = std::shared_ptr<nccl::OpaqueComm>;

  void allgather(const void* input, void* output, size_t bytes_each) override;
  void broadcast(void* data, size_t bytes, int root_position) override;
  bool reduces(DType dtype, ReduceOp op) const override;
  void allreduce(const void* input, void* output, int64_t numel, DType dtype, ReduceOp op) override;

  int position_of(int rank) const;

  nccl::Api api_;
  const GpuStream& stream_;
  std::vector<int> ranks_;
  int position_;
  std::future<Communicator> connecting_;
  Communicator comm_;
};

}  // namespace horosign

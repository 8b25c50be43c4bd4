// Device memory over a host transport, through pinned buffers, for where NCCL cannot serve.
#pragma once

#include "transport/gpu_stream.h"
#include "transport/pool.h"

namespace horosign {

// Its bytes are counted by `host`. A transfer must be kept until the stream has caught up with it.
std::unique_ptr<Transport> staged_transport(Transport& host, const GpuStream& stream, Pool& pinned);

}  // namespace horosign

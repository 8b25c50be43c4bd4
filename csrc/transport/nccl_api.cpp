#include "transport/nccl_api.h"

#include "transport/library.h"

namespace horosign::nccl {

void Api::require(Result result, const char* call, Comm comm) const {
  if (result == kSuccess) return;
  const std::string detail = GetLastError(comm);
  throw std::runtime_error(std::string(call) + " failed: " + GetErrorString(result) +
                           (detail.empty() ? "" : " (" + detail + ")") +
                           "; NCCL_DEBUG=WARN shows more, and HOROSIGN_GPU_TRANSPORT=mpi does "
                           "without NCCL");
}

Api loaded_api() {
  const Library library("libnccl.so.2", RTLD_NOLOAD);
  Api api;
  library.find(api.GetVersion, "ncclGetVersion");
  library.find(api.GetErrorString, "ncclGetErrorString");
  library.find(api.GetLastError, "ncclGetLastError");
  library.find(api.GetUniqueId, "ncclGetUniqueId");
  library.find(api.CommInitRankConfig, "ncclCommInitRankConfig");
  library.find(api.CommGetAsyncError, "ncclCommGetAsyncError");
  library.find(api.CommAbort, "ncclCommAbort");
  library.find(api.GroupStart, "ncclGroupStart");
  library.find(api.GroupEnd, "ncclGroupEnd");
  library.find(api.Send, "ncclSend");
  library.find(api.Recv, "ncclRecv");
  library.find(api.AllGather, "ncclAllGather");
  library.find(api.Broadcast, "ncclBroadcast");
  library.find(api.AllReduce, "ncclAllReduce");
  return api;
}

}  // namespace horosign::nccl

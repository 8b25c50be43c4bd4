// The part of NCCL that horosign calls. The tests hold each line against NCCL's own header.
#pragma once

#include <climits>
#include <cstddef>
#include <string>

namespace horosign::nccl {

struct UniqueId {
  char internal[128];
};

enum Result : unsigned { kSuccess = 0, kInProgress = 7 };
enum RedOp : unsigned { kSum = 0, kProd = 1 };
enum DataType : unsigned {
  kInt8 = 0,
  kUint8 = 1,
  kInt32 = 2,
  kInt64 = 4,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBfloat16 = 9
};

// ncclConfig_t as NCCL 2.17 had it. A later NCCL copies `size` bytes over its own defaults, so this
// suits them all. INT_MIN and null leave the choice to NCCL.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21700;
  int blocking = INT_MIN;
  int cgaClusterSize = INT_MIN;
  int minCTAs = INT_MIN;
  int maxCTAs = INT_MIN;
  const char* netName = nullptr;
};

using Comm = struct OpaqueComm*;
using CudaStream = void*;

// Each member is NCCL's function of that name with "nccl" in front.
struct Api {
  Result (*GetVersion)(int*);
  const char* (*GetErrorString)(Result);
  const char* (*GetLastError)(Comm);
  Result (*GetUniqueId)(UniqueId*);
  Result (*CommInitRankConfig)(Comm*, int, UniqueId, int, Config*);
  Result (*CommGetAsyncError)(Comm, Result*);
  Result (*CommAbort)(Comm);
  Result (*GroupStart)();
  Result (*GroupEnd)();
  Result (*Send)(const void*, size_t, DataType, int, Comm, CudaStream);
  Result (*Recv)(void*, size_t, DataType, int, Comm, CudaStream);
  Result (*AllGather)(const void*, void*, size_t, DataType, Comm, CudaStream);
  Result (*Broadcast)(const void*, void*, size_t, DataType, int, Comm, CudaStream);
  Result (*AllReduce)(const void*, void*, size_t, DataType, RedOp, Comm, CudaStream);

  // Throws std::runtime_error, with NCCL's own words, unless `result` is success.
  void require(Result result, const char* call, Comm comm = nullptr) const;
};

// Finds the functions in the NCCL that torch has loaded, so that the process never holds two.
// Throws std::runtime_error with the loader's answer.
Api loaded_api();

}  // namespace horosign::nccl

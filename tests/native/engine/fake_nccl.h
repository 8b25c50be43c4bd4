// NCCL over fake GPUs, with the habits of the real one that can hang a careless caller:
// - ncclCommInitRank blocks until every member has called it;
// - the first call that joins two ranks blocks until both have made it;
// - a kernel holds up its stream until its peers' kernels run;
// - ncclCommAbort ends its own communicator's kernels and then waits for the whole device.
// It fails the test if two ranks make their calls in different orders, on any communicators.
#pragma once

#include "fake_gpu.h"
#include "transport/nccl_api.h"

namespace horosign::testing::fake_nccl {

nccl::Api api();

// Makes `call`, such as "ncclSend", fail on `gpu` after it has worked `skips` more times.
void fail_call(const FakeGpu& gpu, const std::string& call, int skips = 0);

// What the next kernel on a GPU does in place of its work.
enum class Mishap { ErrorAndHang, ErrorAndEnd, SilentHang };
void fail_kernel(const FakeGpu& gpu, Mishap mishap);

// How many times `call` has been made since the last reset, by all ranks.
int calls(const std::string& call);
// How many communicators have been made and not aborted.
int communicators();
// Fails the calls of ncclCommInitRank that still wait, and forgets calls and planned failures.
void reset();

}  // namespace horosign::testing::fake_nccl

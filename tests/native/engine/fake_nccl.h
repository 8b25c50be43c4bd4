// NCCL over fake GPUs, with the habits of the real one that can hang or mislead a careless caller:
// - start-up is in progress until every member has come, and the first call that joins two ranks
//   until both have made it. Most other calls are for one poll. Only then is the kernel queued;
// - on a blocking communicator the call itself waits for that long;
// - a kernel holds up its stream until its peers' kernels run;
// - an allreduce adds in the order of a ring;
// - ncclCommAbort ends its own communicator's kernels and then waits for the whole device.
// It fails the test for what the real one forbids:
// - two ranks that make their calls in different orders, on any communicators;
// - two threads inside calls on one communicator, an abort included;
// - any call but a poll or an abort on a communicator that is in progress;
// - a thread that was told ncclInProgress, and before an abort ends or turns to another
// communicator.
#pragma once

#include "fake_gpu.h"
#include "transport/nccl_api.h"

namespace horosign::testing::fake_nccl {

nccl::Api api();

// Makes `call`, such as "ncclSend", fail on `gpu` after it has worked `skips` more times. With
// " in progress" after its name, it first returns ncclInProgress.
void fail_call(const FakeGpu& gpu, const std::string& call, int skips = 0);

// As NCCL_COMM_BLOCKING=1 does, until the next reset.
void force_blocking();

// What the next kernel on a GPU does in place of its work.
enum class Mishap { ErrorAndHang, ErrorAndEnd, SilentHang };
void fail_kernel(const FakeGpu& gpu, Mishap mishap);

// Makes each kernel take as long as its bytes do at this rate, until the next reset.
void limit_rate(double bytes_per_second);

// How often, since this was last asked, a GPU was given a kernel of one communicator while another
// stream held one of another. The real NCCL can deadlock then.
int take_overlaps();
bool is_at_work(const FakeGpu& gpu);
// The most that one rank has received in one call since the last reset.
size_t most_bytes_received();
// How many times `call` has been made since the last reset, by all ranks.
int calls(const std::string& call);
// How many communicators have been made and not aborted.
int communicators();
// Fails the blocking calls that still wait, and forgets calls and planned failures.
void reset();

}  // namespace horosign::testing::fake_nccl

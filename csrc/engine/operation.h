// One rank's side of an operation: its request, its memory, and in the end its result.
#pragma once

#include <atomic>

#include "engine/messages.h"
#include "engine/settings.h"
#include "transport/gpu_stream.h"

namespace horosign {

// The memory of a ballot that an optimizer has packed, and for a cast that of its tally.
struct PackedBits {
  Bits ballot{}, verdict{};
  const Word* carry = nullptr;
  Word* next_carry = nullptr;
};

// The submitter fills in the first part, holds the memory until `done`, and only then reads the
// results. In between, the operation belongs to the engine.
struct Operation {
  Request request;
  // For each tensor, contiguous, and the same for an operation in place. A broadcast uses only
  // outputs; allgather and alltoall use only inputs.
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  bool zero_negative = false;  // How this rank's zeros vote in a one-bit majority vote.
  PackedBits bits;
  void* remainder = nullptr;  // Of this rank's shard of a mean.
  Gpu* gpu = nullptr;
  std::unique_ptr<Fence> produced;  // On a GPU: when the memory is ready for the engine.

  std::atomic<bool> done{false};
  Outcome outcome;
  // What the engine made because its size was not known: each tensor of an allgather or alltoall,
  // or the two planes of a verdict.
  std::vector<Buffer> results;

  std::atomic<bool> matched{false};
  Clock::time_point submitted_at, matched_at;
  Buffer packed;  // A majority vote's ballot.
};

using OperationPtr = std::shared_ptr<Operation>;

}  // namespace horosign

// The collectives on whole numbers. Each adds its part to a program; S is the tensor's size.
#pragma once

#include "collectives/program.h"

namespace horosign {

// `how` gives the output, dtype, op and factors; its sources are filled in here. Sums run in rank
// order whichever way the numbers travel, so neither fusion nor `direct` changes a result.

// Direct: one phase that sends (N-1)S. Otherwise two phases that send 2S(N-1)/N.
void allreduce(Program& program, const void* input, Reduction how, bool direct);

// One phase that sends S(N-1)/N. `elements` cuts the input.
void reducescatter(Program& program, const void* input, const Parts& elements, Reduction how);

// One phase that sends (N-1)S. `bytes` cuts the output.
void allgather(Program& program, const void* input, void* output, const Parts& bytes);

// One phase.
void alltoall(Program& program, const void* input, const Parts& sent_bytes, void* output,
              const Parts& received_bytes);

// In place. Direct: one phase in which the root sends (N-1)S. Otherwise the root deals out parts
// and the others pass them on, so that no rank sends more than S.
void broadcast(Program& program, void* data, size_t bytes, int root, bool direct);

}  // namespace horosign

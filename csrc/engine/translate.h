// From an operation to the kernels and collectives that carry it out.
#pragma once

#include "engine/operation.h"

namespace horosign {

// Packs a majority vote's tensors into its ballot, and flags each that is not finite.
void pack_vote(Operation& operation, const Lane& lane, int32_t* nonfinite);

// Adds a matched operation to the program of its launch, among `ranks`. `launch_bytes` is the size
// of all the launch's tensors, by which a dense collective picks its route.
void add_to_program(Program& program, Operation& operation, const std::vector<int>& ranks,
                    size_t launch_bytes);

}  // namespace horosign

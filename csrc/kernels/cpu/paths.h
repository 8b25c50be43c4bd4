// The CPU paths. A build holds the portable one and those for its architecture.
#pragma once

#include "kernels/kernels.h"

namespace horosign::cpu {

const Kernels& portable_kernels();
const Kernels& avx2_kernels();    // Call only where the processor has AVX2 and F16C.
const Kernels& avx512_kernels();  // Call only where it also has AVX-512 F, BW, DQ and VL.
const Kernels& neon_kernels();

}  // namespace horosign::cpu

// The CPU paths. A build holds the portable one and the one for its architecture.
#pragma once

#include "kernels/kernels.h"

namespace horosign::cpu {

const Kernels& portable_kernels();
const Kernels& avx2_kernels();  // Call only where the processor has AVX2 and F16C.
const Kernels& neon_kernels();

}  // namespace horosign::cpu

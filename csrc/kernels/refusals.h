// The errors that kernels throw. They are compiled apart from the kernels, so that none of the
// standard library's inline code is compiled for an instruction set that the processor may lack.
#pragma once

#include "kernels/types.h"

namespace horosign {

// Each throws std::invalid_argument.
[[noreturn]] void refuse_dtype(DType dtype, const char* kernel);
void check_code(Code code);
void check_voters(int voters);
void check_reduction(const Reduction& reduction);

}  // namespace horosign

#include "kernels/cpu/paths.h"
#include "kernels/cpu/vector_kernels.h"

namespace horosign::cpu {
namespace {

struct Portable : VectorLanes<Portable, 16> {};

}  // namespace

const Kernels& portable_kernels() { return VectorKernels<Portable>::instance(); }

}  // namespace horosign::cpu

#include "kernels/cuda/runtime.h"
#include "target.h"

Target open_target(const std::string&) {
  horosign::Gpu& gpu = horosign::cuda::open(0);
  return {gpu.kernels(), &gpu};
}

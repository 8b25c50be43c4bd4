// What the files of the CUDA module share.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "kernels/gpu.h"

namespace horosign::cuda {

// Throws std::runtime_error with `call` and CUDA's text, unless the status is success.
void check(cudaError_t status, const char* call);

// Makes a GPU the calling thread's device for as long as it lives.
class Entered {
 public:
  explicit Entered(Gpu& gpu) : gpu_(gpu), previous_(gpu.enter()) {}
  ~Entered() { gpu_.leave(previous_); }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;

 private:
  Gpu& gpu_;
  int previous_;
};

// Loads every kernel onto `gpu`, which must outlive the result.
std::unique_ptr<Kernels> load_kernels(Gpu& gpu);

// The same object for the same index, never destroyed.
Gpu& open(int index);

}  // namespace horosign::cuda

// What serve.cpp runs kernels on. Each program links one definition.
#pragma once

#include "kernels/gpu.h"

struct Target {
  const horosign::Kernels& kernels;
  horosign::Gpu* gpu = nullptr;  // Null if the kernels work on host memory.
};

Target open_target(const std::string& name);

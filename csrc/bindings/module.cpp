#include "bindings/bindings.h"

PYBIND11_MODULE(_core, module) { horosign::bind_kernels(module); }

#include "bindings/bindings.h"

PYBIND11_MODULE(_core, module) {
  horosign::bind_kernels(module);
  horosign::bind_operation(module);
  horosign::bind_mesh(module);
  horosign::bind_engine(module);
  horosign::bind_process(module);
}

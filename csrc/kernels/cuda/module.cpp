// horosign._cuda: hands a Gpu to horosign._core, which holds nothing of CUDA's.
#include <pybind11/pybind11.h>

#include "kernels/cuda/runtime.h"

namespace py = pybind11;

PYBIND11_MODULE(_cuda, module) {
  module.def(
      "open", [](int index) { return reinterpret_cast<uintptr_t>(&horosign::cuda::open(index)); },
      py::arg("index"), py::call_guard<py::gil_scoped_release>());
  module.attr("ARCHITECTURES") = py::tuple(py::str(HOROSIGN_ARCHITECTURES).attr("split")(","));
  module.attr("RUNTIME_VERSION") =
      py::make_tuple(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

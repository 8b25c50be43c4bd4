#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <utility>

#include "kernels/types.h"

namespace horosign {

// Python passes memory as addresses, and a ballot or verdict as the addresses of its two planes.
using Address = uintptr_t;
using Planes = std::pair<Address, Address>;

template <typename T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

inline Bits bits(Planes planes) {
  return {pointer<Word>(planes.first), pointer<Word>(planes.second)};
}

// For waits that have released the GIL.
inline void raise_pending_signals() {
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

void bind_kernels(pybind11::module_& module);
void bind_operation(pybind11::module_& module);
void bind_mesh(pybind11::module_& module);
void bind_engine(pybind11::module_& module);
void bind_process(pybind11::module_& module);

}  // namespace horosign

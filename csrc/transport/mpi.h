// The transport over whichever MPI mpi4py has started.
#pragma once

#include "transport/transport.h"

namespace horosign {

// What differs between MPIs, as mpi4py reports it.
struct MpiHandles {
  std::string library;  // mpi4py's extension, through which the functions are found.
  size_t handle_bytes;  // An int in MPICH and its kin, a pointer in Open MPI.
  size_t status_bytes;
  uintptr_t communicator;  // For this transport alone, with errors returned.
  uintptr_t byte_type;
  int any_source;
  int max_tag;
};

std::unique_ptr<Transport> mpi_transport(const MpiHandles& handles);

}  // namespace horosign

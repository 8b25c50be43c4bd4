// A channel of a mesh, on its way through Python to an engine.
#pragma once

#include <string>
#include <vector>

#include "transport/transport.h"

namespace horosign {

struct UntakenChannel {
  std::unique_ptr<Transport> transport;  // Null once taken.
  std::vector<std::string> addresses;    // By rank.
  bool encrypts;
};

}  // namespace horosign

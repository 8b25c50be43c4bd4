// libFuzzer's entry, which test_wire.cpp calls too. Any bytes are refused, or are a message that
// encodes to those same bytes.
#include <cstdlib>
#include <stdexcept>

#include "engine/messages.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try {
    if (horosign::encode(horosign::decode(bytes)) != bytes) std::abort();
  } catch (const std::runtime_error&) {
  }
  return 0;
}

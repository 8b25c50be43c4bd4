// A double of libcuda.so.1, for test_cuda_install.py. FAKE_DRIVER_CUDA holds its version,
// such as 12080, and FAKE_DRIVER_GPUS its GPUs' compute capabilities, such as "70 90". With no
// version it answers as a toolkit's stub of the driver does.
#include <cstdlib>
#include <iterator>
#include <sstream>
#include <vector>

namespace {

constexpr int kInvalidValue = 1, kStubLibrary = 34, kNoDevice = 100;
constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;

std::vector<int> numbers_in(const char* variable) {
  const char* value = std::getenv(variable);
  std::istringstream text(value ? value : "");
  return {std::istream_iterator<int>(text), std::istream_iterator<int>()};
}

std::vector<int> gpus() { return numbers_in("FAKE_DRIVER_GPUS"); }

}  // namespace

extern "C" {

int cuDriverGetVersion(int* version) {
  const std::vector<int> given = numbers_in("FAKE_DRIVER_CUDA");
  if (given.empty()) return kStubLibrary;
  *version = given[0];
  return 0;
}

int cuInit(unsigned) { return gpus().empty() ? kNoDevice : 0; }

int cuDeviceGetCount(int* count) {
  *count = static_cast<int>(gpus().size());
  return 0;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute != kCapabilityMajor && attribute != kCapabilityMinor) return kInvalidValue;
  const int capability = gpus().at(device);
  *value = attribute == kCapabilityMajor ? capability / 10 : capability % 10;
  return 0;
}

}  // extern "C"

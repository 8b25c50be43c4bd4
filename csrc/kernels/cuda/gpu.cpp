// The Gpu interface, over the CUDA runtime.
#include <dlfcn.h>

#include <cstdio>
#include <limits>
#include <map>
#include <mutex>
#include <stdexcept>

#include "kernels/cuda/runtime.h"

namespace horosign::cuda {
namespace {

std::string describe(cudaError_t status) {
  return std::string(cudaGetErrorString(status)) + " (" + cudaGetErrorName(status) + ")";
}

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int index) : index_(index) {
    kernels_ = load_kernels(*this);
    const Entered entered(*this);
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = index;
    check(cudaMemPoolCreate(&pool_, &properties), "cudaMemPoolCreate");
    // The pool keeps what it has taken, so a steady step asks the driver for nothing.
    uint64_t keep = std::numeric_limits<uint64_t>::max();
    set(cudaMemPoolAttrReleaseThreshold, &keep);
    // It must never make one stream wait for another, which may be waiting for a peer.
    int never = 0;
    set(cudaMemPoolReuseAllowInternalDependencies, &never);
  }

  const Kernels& kernels() const override { return *kernels_; }

  std::string uuid() const override {
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, index_), "cudaGetDeviceProperties");
    std::string text;
    for (const char byte : properties.uuid.bytes) {
      char digits[3];
      std::snprintf(digits, sizeof digits, "%02x", static_cast<unsigned char>(byte));
      text += digits;
    }
    return text;
  }

  int enter() override {
    int previous = 0;
    check(cudaGetDevice(&previous), "cudaGetDevice");
    // A thread that never chose a device reports 0. Going back there would create a context of
    // hundreds of megabytes on a GPU that is another rank's, so such a thread stays here.
    if (previous != index_ && !has_context()) previous = index_;
    check(cudaSetDevice(index_), "cudaSetDevice");
    return previous;
  }

  void leave(int previous) noexcept override {
    if (previous != index_) cudaSetDevice(previous);
  }

  Stream create_stream() override {
    const Entered entered(*this);
    // The highest priority lets a tally start between the blocks of backward's long kernels.
    int least = 0, greatest = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
    cudaStream_t stream;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest),
          "cudaStreamCreateWithPriority");
    return stream;
  }

  void destroy_stream(Stream stream) noexcept override {
    give_back([&] { cudaStreamDestroy(native(stream)); });
  }

  Event create_event() override {
    const Entered entered(*this);
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    return event;
  }

  void destroy_event(Event event) noexcept override {
    give_back([&] { cudaEventDestroy(static_cast<cudaEvent_t>(event)); });
  }

  void record(Event event, Stream stream) override {
    const Entered entered(*this);
    check(cudaEventRecord(static_cast<cudaEvent_t>(event), native(stream)), "cudaEventRecord");
  }

  void wait(Stream stream, Event event) override {
    const Entered entered(*this);
    check(cudaStreamWaitEvent(native(stream), static_cast<cudaEvent_t>(event), 0),
          "cudaStreamWaitEvent");
  }

  bool reached(Event event) override {
    const Entered entered(*this);
    const cudaError_t status = cudaEventQuery(static_cast<cudaEvent_t>(event));
    if (status == cudaErrorNotReady) return false;
    check(status, "cudaEventQuery");
    return true;
  }

  void* allocate(size_t bytes, Stream stream) override {
    if (!bytes) return nullptr;
    const Entered entered(*this);
    void* memory;
    check(cudaMallocFromPoolAsync(&memory, bytes, pool_, native(stream)),
          "cudaMallocFromPoolAsync");
    return memory;
  }

  void release(void* memory, Stream stream) noexcept override {
    if (memory) give_back([&] { cudaFreeAsync(memory, native(stream)); });
  }

  void* allocate_pinned(size_t bytes) override {
    if (!bytes) return nullptr;
    const Entered entered(*this);
    void* memory;
    check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable), "cudaHostAlloc");
    return memory;
  }

  void release_pinned(void* memory) noexcept override {
    if (memory) give_back([&] { cudaFreeHost(memory); });
  }

  void transfer(void* to, const void* from, size_t bytes, Stream stream) override {
    if (!bytes) return;
    const Entered entered(*this);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "cudaMemcpyAsync");
  }

 private:
  void set(cudaMemPoolAttr attribute, void* value) {
    check(cudaMemPoolSetAttribute(pool_, attribute, value), "cudaMemPoolSetAttribute");
  }

  // Releasing fails only on a device that has already failed, or while the process exits.
  template <class Release>
  void give_back(Release release) noexcept {
    try {
      const Entered entered(*this);
      release();
    } catch (const std::exception&) {
    }
  }

  // Whether the calling thread is bound to any device. Only the driver's interface can tell.
  static bool has_context() {
    using GetCurrent = int (*)(void** context);
    static const auto get_current = [] {
      // The runtime has loaded the driver, or no Gpu would exist.
      void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
      void* symbol = driver ? dlsym(driver, "cuCtxGetCurrent") : nullptr;
      if (!symbol) throw std::runtime_error("libcuda.so.1 does not offer cuCtxGetCurrent");
      return reinterpret_cast<GetCurrent>(symbol);
    }();
    void* context = nullptr;
    return get_current(&context) == 0 && context;
  }

  const int index_;
  std::unique_ptr<Kernels> kernels_;
  cudaMemPool_t pool_ = nullptr;
};

// Why the runtime cannot count the GPUs and, after a semicolon, what to do about it.
std::string explain_start(cudaError_t status) {
  const std::string needed = "NVIDIA driver for CUDA " + std::to_string(CUDART_VERSION / 1000);
  int driver = 0;  // It stays 0 if there is none.
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0 &&
      driver / 1000 < CUDART_VERSION / 1000) {
    return "horosign's kernels need an " + needed + " or later, and this one is for CUDA " +
           std::to_string(driver / 1000) + "." + std::to_string(driver % 1000 / 10) +
           "; update the driver, or install horosign again on this machine with `pip install "
           "--force-reinstall --no-deps --no-cache-dir`, which looks for an nvcc that suits it";
  }
  return describe(status) + "; check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows a GPU " +
         "and an " + needed + " or later";
}

int attribute_of(int index, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, index), "cudaDeviceGetAttribute");
  return value;
}

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) throw std::runtime_error(call + (" failed: " + describe(status)));
}

Gpu& open(int index) {
  static std::mutex mutex;
  static auto& gpus = *new std::map<int, Gpu*>;  // Guarded by the mutex, and never destroyed.
  const std::lock_guard lock(mutex);
  if (const auto found = gpus.find(index); found != gpus.end()) return *found->second;

  const std::string refusal = "cannot use cuda:" + std::to_string(index) + ": ";
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    throw std::runtime_error(refusal + explain_start(status));
  }
  if (index < 0 || index >= count) {
    throw std::runtime_error(refusal + "this process sees " + std::to_string(count) +
                             " GPUs; check CUDA_VISIBLE_DEVICES");
  }
  const int major = attribute_of(index, cudaDevAttrComputeCapabilityMajor);
  const int minor = attribute_of(index, cudaDevAttrComputeCapabilityMinor);
  if (major * 10 + minor < 75) {
    throw std::runtime_error(refusal + "its compute capability is " + std::to_string(major) + "." +
                             std::to_string(minor) + ", and horosign's kernels need 7.5 or later" +
                             "; choose another GPU with CUDA_VISIBLE_DEVICES, or use the CPU");
  }
  Gpu* gpu = new CudaGpu(index);
  gpus[index] = gpu;
  return *gpu;
}

}  // namespace horosign::cuda

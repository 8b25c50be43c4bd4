// The only file that nvcc compiles: it makes a kernel of each body, and launches it.
#include "kernels/cuda/grid_kernels.h"
#include "kernels/cuda/runtime.h"

namespace horosign::cuda {

// Without the 1, ptxas spills a register here and there to fit one more block on a processor.
template <class Body>
__global__ void __launch_bounds__(kThreads, 1)
    run(const Body body, const typename Body::Row* __restrict__ rows, int count) {
  body(rows, count, blockIdx.x, threadIdx.x);
}

namespace {

std::vector<const void*>& all_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

// A body's kernel. Naming it anywhere also enters it in all_kernels() when the module loads.
template <class Body>
struct KernelOf {
  static const void* const address;
};

template <class Body>
const void* const KernelOf<Body>::address =
    all_kernels().emplace_back(reinterpret_cast<const void*>(&run<Body>));

// A table's copy on the device. Its memory is taken and given back in the order of the stream.
class DeviceTable {
 public:
  DeviceTable(Gpu& gpu, size_t bytes, Stream stream)
      : gpu_(gpu), bytes_(bytes), stream_(stream), memory_(gpu.allocate(bytes, stream)) {}
  ~DeviceTable() { gpu_.release(memory_, stream_); }
  DeviceTable(const DeviceTable&) = delete;
  DeviceTable& operator=(const DeviceTable&) = delete;

  // CUDA takes a copy of up to 64 KB of ordinary host memory along in the stream's commands: the
  // call does not wait for the device, and the source may change as soon as it returns.
  void* fill(const void* rows) {
    constexpr size_t kPieceBytes = 32 * 1024;
    for (size_t done = 0; done < bytes_; done += kPieceBytes) {
      gpu_.transfer(static_cast<char*>(memory_) + done, static_cast<const char*>(rows) + done,
                    std::min(kPieceBytes, bytes_ - done), stream_);
    }
    return memory_;
  }

 private:
  Gpu& gpu_;
  size_t bytes_;
  Stream stream_;
  void* memory_;
};

struct DeviceLauncher {
  Gpu* gpu;

  template <class Body>
  void launch(Body body, const typename Body::Row* rows, int count, int64_t blocks,
              Stream stream) const {
    const Entered entered(*gpu);
    DeviceTable table(*gpu, count * sizeof *rows, stream);
    void* device_rows = table.fill(rows);
    void* arguments[] = {&body, &device_rows, &count};
    check(cudaLaunchKernel(KernelOf<Body>::address, dim3(static_cast<unsigned>(blocks)),
                           dim3(kThreads), arguments, 0, static_cast<cudaStream_t>(stream)),
          "cudaLaunchKernel");
  }
};

}  // namespace

std::unique_ptr<Kernels> load_kernels(Gpu& gpu) {
  // CUDA would load each kernel at its first launch, which can wait for all that the device is
  // running: for ever, if that is a collective whose peer is waiting for this rank.
  const Entered entered(gpu);
  for (const void* kernel : all_kernels()) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel), "loading horosign's CUDA kernels");
  }
  return std::make_unique<GridKernels<DeviceLauncher>>(DeviceLauncher{&gpu});
}

}  // namespace horosign::cuda

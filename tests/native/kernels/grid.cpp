// Runs the CUDA kernels' own bodies on the host, one thread after another, over their real grids.
#include "kernels/cuda/grid_kernels.h"
#include "target.h"

namespace {

using namespace horosign;

struct HostLauncher {
  // Launches take turns, as a result that depends on the order of threads is a race on a GPU.
  mutable bool backwards = false;

  template <class Body>
  void launch(const Body& body, const typename Body::Row* rows, int count, int64_t blocks,
              Stream) const {
    // A copy of just the right size, so that AddressSanitizer sees a read past the last row.
    const std::vector<typename Body::Row> table(rows, rows + count);
    backwards = !backwards;
    const int64_t threads = blocks * cuda::kThreads;
    for (int64_t n = 0; n < threads; ++n) {
      const int64_t index = backwards ? threads - 1 - n : n;
      body(table.data(), count, index / cuda::kThreads, static_cast<int>(index % cuda::kThreads));
    }
  }
};

}  // namespace

Target open_target(const std::string&) {
  static const cuda::GridKernels<HostLauncher> kernels(HostLauncher{});
  return {kernels};
}

// All that an engine is told when it is built.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

namespace horosign {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point then, Clock::time_point now = Clock::now()) {
  return std::chrono::duration<double>(now - then).count();
}

// Time spent polling. A long gap counts for little: the process was suspended or starved in it.
class PollTimer {
 public:
  double seconds() {
    const Clock::time_point now = Clock::now();
    if (last_) seconds_ += std::min(seconds_since(*last_, now), 0.1);
    last_ = now;
    return seconds_;
  }

 private:
  std::optional<Clock::time_point> last_;
  double seconds_ = 0;
};

enum class GpuTransport : uint8_t { Auto, Nccl, Mpi };

struct Settings {
  int rank = 0;
  std::vector<std::string> hosts{"localhost"};  // By rank.
  std::vector<std::string> addresses;           // By rank, where the transport knows them.
  std::vector<int> only;  // The ranks that have this engine, in order, if they are not all.
  bool encrypts = false;  // Whether the transport does, so that nothing may go round it.
  size_t fusion_bytes = 16 << 20;
  size_t nccl_slice_bytes = 16 << 20;  // A multiple of 8, and the same on all ranks.
  double stall_warning_seconds = 60;   // 0 is never.
  double stall_shutdown_seconds = 0;   // 0 is never.
  double timeout_seconds = 300;
  GpuTransport gpu_transport = GpuTransport::Auto;
  bool log_warnings = true, log_time = true;

  int size() const { return static_cast<int>(hosts.size()); }
  bool is_over_zeromq() const { return !addresses.empty(); }
  int sequencer() const { return only.empty() ? 0 : only.front(); }
  size_t population() const { return only.empty() ? hosts.size() : only.size(); }
  std::vector<int> ranks() const {
    std::vector<int> all(hosts.size());
    std::iota(all.begin(), all.end(), 0);
    return only.empty() ? all : only;
  }
};

}  // namespace horosign

// A GPU that does all work as late as CUDA allows.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "check.h"
#include "kernels/gpu.h"

namespace horosign::testing {

// Guards every FakeGpu and the fake NCCL, and is held while queued work runs.
std::recursive_mutex& device_mutex();

// A device address has a bit set that makes the host fault on it.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 60;

template <typename T>
T* device_address(T* memory) {
  return memory ? reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(memory) | kDeviceBit) : nullptr;
}

inline bool is_on_device(const void* address) {
  return reinterpret_cast<uintptr_t>(address) & kDeviceBit;
}

template <typename T>
T* memory_behind(T* address) {
  CHECK_THAT(!address || is_on_device(address), "The GPU was given a host address.");
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) & ~kDeviceBit);
}

// A stream is a queue that moves only when the host polls one of its events, or when a stream that
// is moving waits for one, and then only up to that event. So work that nobody waits for is never
// done, and a missing wait gives a wrong answer every time.
class FakeGpu final : public Gpu {
 public:
  // Returns false while it is blocked, and is then tried again.
  using Work = std::function<bool()>;

  // Like a real one it is never destroyed, as NCCL's threads may outlive an engine.
  static FakeGpu& make(std::string uuid);
  // That of the calling thread, or null.
  static FakeGpu* current();

  void queue(Stream stream, Work work);
  // Blocks until the engine's streams are empty, as the CUDA calls that free memory do.
  void synchronize();
  // A stream of the user's, which `synchronize` leaves behind.
  Stream create_user_stream();
  // How much work is queued on the engine's streams, not counting the return of memory.
  size_t unfinished();
  // How many allocations and events have not been given back.
  size_t resources();
  size_t pinned_frees();
  // From now on every call that can throw does, and no work runs.
  void break_down();

  const Kernels& kernels() const override { return *kernels_; }
  std::string uuid() const override { return uuid_; }
  int enter() override;
  void leave(int previous) noexcept override;
  Stream create_stream() override;
  void destroy_stream(Stream stream) noexcept override;
  Event create_event() override;
  void destroy_event(Event event) noexcept override;
  void record(Event event, Stream stream) override;
  void wait(Stream stream, Event event) override;
  bool reached(Event event) override;
  void* allocate(size_t bytes, Stream stream) override;
  void release(void* memory, Stream stream) noexcept override;
  void* allocate_pinned(size_t bytes) override;
  void release_pinned(void* memory) noexcept override;
  void transfer(void* to, const void* from, size_t bytes, Stream stream) override;

 private:
  struct Queue {
    std::deque<Work> work;
    uint64_t done = 0;
    size_t releases = 0;

    uint64_t end() const { return done + work.size(); }
    bool run_to(uint64_t position);
  };

  struct Mark {
    std::shared_ptr<Queue> queue;
    uint64_t position = 0;
    int polls = 0;
  };

  FakeGpu(std::string uuid, int index);
  std::unique_lock<std::recursive_mutex> use();
  bool is_pinned(const void* memory, size_t bytes) const;

  const std::string uuid_;
  const int index_;
  std::unique_ptr<Kernels> kernels_;
  std::map<Stream, std::shared_ptr<Queue>> streams_;
  std::vector<std::shared_ptr<Queue>> engine_queues_;  // They outlive their streams, as in CUDA.
  std::map<const char*, size_t> pinned_;
  size_t resources_ = 0, pinned_frees_ = 0;
  bool broken_ = false;
};

// The portable CPU kernels, each queued on a stream of `gpu`.
std::unique_ptr<Kernels> queued_kernels(FakeGpu& gpu);

}  // namespace horosign::testing

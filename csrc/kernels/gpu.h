// All that horosign asks of one GPU. The CUDA module implements it, and so does a test double.
#pragma once

#include <string>

#include "kernels/kernels.h"

namespace horosign {

using Event = void*;  // A cudaEvent_t.

// Any thread may call, and finds its current device unchanged afterwards. A failure throws
// std::runtime_error with the call's name and CUDA's own text.
class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual const Kernels& kernels() const = 0;
  // Equal for two ranks exactly when they use the same GPU.
  virtual std::string uuid() const = 0;
  // Makes this the calling thread's device, as NCCL needs, and returns the one that was.
  virtual int enter() = 0;
  virtual void leave(int previous) noexcept = 0;

  virtual Stream create_stream() = 0;  // One that does not synchronize with the default stream.
  virtual void destroy_stream(Stream stream) noexcept = 0;

  virtual Event create_event() = 0;
  virtual void destroy_event(Event event) noexcept = 0;
  virtual void record(Event event, Stream stream) = 0;
  virtual void wait(Stream stream, Event event) = 0;  // The stream waits, not the host.
  virtual bool reached(Event event) = 0;

  // Device memory, in the order of `stream`: neither call waits for the device.
  virtual void* allocate(size_t bytes, Stream stream) = 0;
  virtual void release(void* memory, Stream stream) noexcept = 0;
  virtual void* allocate_pinned(size_t bytes) = 0;
  virtual void release_pinned(void* memory) noexcept = 0;  // Waits for the whole device.

  // Queues a copy between pinned and device memory, in either direction.
  virtual void transfer(void* to, const void* from, size_t bytes, Stream stream) = 0;
};

}  // namespace horosign

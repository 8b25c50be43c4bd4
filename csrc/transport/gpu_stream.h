// Owners of a GPU's streams and events.
#pragma once

#include "kernels/gpu.h"
#include "transport/transport.h"

namespace horosign {

class GpuStream {
 public:
  explicit GpuStream(Gpu& gpu) : gpu(gpu), handle(gpu.create_stream()) {}
  GpuStream(const GpuStream&) = delete;
  ~GpuStream() { gpu.destroy_stream(handle); }

  Gpu& gpu;
  const Stream handle;
};

// Done once the device has finished all that was queued on `stream` before it was made.
class Fence final : public Transfer {
 public:
  Fence(Gpu& gpu, Stream stream) : gpu_(gpu), event_(gpu.create_event(), Destroy{&gpu}) {
    gpu.record(event_.get(), stream);
  }

  bool done() override { return gpu_.reached(event_.get()); }
  // Makes later work on another stream wait for it.
  void hold(Stream stream) const { gpu_.wait(stream, event_.get()); }

 private:
  struct Destroy {
    Gpu* gpu;
    void operator()(Event event) const { gpu->destroy_event(event); }
  };

  Gpu& gpu_;
  std::unique_ptr<void, Destroy> event_;
};

// Makes a GPU the calling thread's device for a while.
class OnGpu {
 public:
  explicit OnGpu(Gpu& gpu) : gpu_(gpu), previous_(gpu.enter()) {}
  OnGpu(const OnGpu&) = delete;
  ~OnGpu() { gpu_.leave(previous_); }

 private:
  Gpu& gpu_;
  int previous_;
};

}  // namespace horosign

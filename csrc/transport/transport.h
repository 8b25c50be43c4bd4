// Moving bytes between ranks. MPI, ZeroMQ and NCCL all stand behind this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/types.h"

namespace horosign {

// A receive from kAnyPeer takes a message of up to its size from any rank. Its caller counts it.
constexpr int kAnyPeer = -1;

struct Message {
  int peer;  // A rank of the job, never this one.
  void* data;
  size_t bytes;
};

// Messages between the same two ranks under the same tag match in the order given.
struct Phase {
  std::vector<Message> sends, receives;
};

// Tag 0 carries control messages. A transport with fewer tags wraps the others around.
using Tag = uint64_t;

struct Traffic {
  uint64_t bytes_sent = 0, bytes_received = 0;

  void count(const Phase& phase) {
    for (const Message& send : phase.sends) bytes_sent += send.bytes;
    for (const Message& receive : phase.receives) {
      if (receive.peer != kAnyPeer) bytes_received += receive.bytes;
    }
  }
};

// The link to `peer` failed, or to some rank if that is kAnyPeer.
struct LinkError : std::runtime_error {
  LinkError(int peer, const std::string& what) : std::runtime_error(what), peer(peer) {}
  int peer;
};

// Work under way. It never blocks, and the memory that it uses must outlive it.
class Transfer {
 public:
  virtual ~Transfer() = default;
  // Whether what depends on it may start: at once on the CPU, in stream order on a GPU.
  virtual bool done() = 0;
};

// For a phase that is empty, or that is wholly on a stream.
class AlreadyDone final : public Transfer {
 public:
  bool done() override { return true; }
};

// Collectives that a transport brings along, over all of its ranks, in stream order.
class Builtins {
 public:
  virtual ~Builtins() = default;
  virtual bool gathers(size_t bytes_each) const = 0;
  virtual void allgather(const void* input, void* output, size_t bytes_each) = 0;
  virtual void broadcast(void* data, size_t bytes, int root_position) = 0;
  virtual bool reduces(DType dtype, ReduceOp op) const = 0;
  virtual void allreduce(const void* input, void* output, int64_t numel, DType dtype,
                         ReduceOp op) = 0;
};

class Transport {
 public:
  virtual ~Transport() = default;
  // Never returns null.
  virtual std::unique_ptr<Transfer> start(const Phase& phase, Tag tag) = 0;
  virtual Builtins* builtins() { return nullptr; }
  // Throws if something failed in the background.
  virtual void check() {}
  // Its engine has ended. One that moves bytes unasked leaves the transfers' memory alone now.
  virtual void close() {}

  Traffic traffic;
};

// For a world of one, which needs no library.
class NoPeers final : public Transport {
 public:
  std::unique_ptr<Transfer> start(const Phase&, Tag) override {
    throw std::logic_error("a world of one has nobody to exchange with");
  }
};

}  // namespace horosign

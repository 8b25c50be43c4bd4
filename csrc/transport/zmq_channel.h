// The transport over one channel of a mesh.
#pragma once

#include "transport/zmq_mesh.h"

namespace horosign::zmq {

// Tag 0 takes sends, or one receive from kAnyPeer, as a Mailbox makes them. Every other tag takes
// payloads between named ranks, and dropping such a transfer before it is done closes the channel.
class Mesh::Channel final : public Transport {
 public:
  Channel(std::shared_ptr<Mesh> mesh, uint64_t number, std::vector<int> ranks)
      : mesh_(std::move(mesh)), number_(number), ranks_(std::move(ranks)) {}
  ~Channel() override { close(); }

  std::unique_ptr<Transfer> start(const Phase& phase, Tag tag) override;
  void close() override;

 private:
  class Payloads;
  class OutgoingLetters;
  class IncomingLetter;

  // Calls `is_done` with the lock held, and again after pumping if it says no.
  template <typename IsDone>
  bool poll(IsDone is_done);

  const std::shared_ptr<Mesh> mesh_;
  const uint64_t number_;
  const std::vector<int> ranks_;
  Time pumped_at_;
};

}  // namespace horosign::zmq

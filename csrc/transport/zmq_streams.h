// Matches the payloads between this rank and one peer, and bounds those that come early.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string_view>

#include "transport/transport.h"

namespace horosign::zmq {

// Under each tag the bytes flow as one stream in each direction. The receiver grants as many as it
// has posted receives for. A sender may be ahead of its grants by `early_bytes` over all tags, so
// a small message waits for no grant, and one that is granted never waits for one that is not.
class Streams {
 public:
  // What is left of a message. Its bytes are taken off `*unfinished` as they are copied.
  struct Piece {
    char* data;
    size_t bytes;
    size_t* unfinished;
  };

  struct Chunk {
    Tag tag;
    std::string_view bytes;
  };

  explicit Streams(size_t early_bytes) : early_bytes_(early_bytes) {}

  void send(Tag tag, Piece piece) { sends_[tag].push_back(piece); }
  void granted(Tag tag, int64_t bytes);
  // Up to `most` bytes that may go now, which the caller copies at once. Earlier tags go first.
  std::optional<Chunk> take_chunk(size_t most);

  // The caller grants the peer that many bytes.
  void receive(Tag tag, Piece piece);
  // Returns false if the peer is further ahead than it may be.
  bool arrived(Tag tag, std::string_view bytes);

  bool has_sends() const { return !sends_.empty(); }
  bool is_idle() const { return sends_.empty() && receives_.empty(); }

 private:
  using Pieces = std::map<Tag, std::deque<Piece>>;  // With no empty queue.

  static void advance(Pieces& pieces, Pieces::iterator queue, size_t bytes);
  // Returns what no receive has room for.
  std::string_view deliver(Tag tag, std::string_view bytes);

  const size_t early_bytes_;
  Pieces sends_, receives_;
  std::map<Tag, int64_t> credit_;  // Granted less sent, where that is not 0.
  size_t ahead_bytes_ = 0;         // The sum of the debts among those.
  std::multimap<Tag, std::string> early_;
  size_t kept_bytes_ = 0;  // In `early_`.
};

}  // namespace horosign::zmq

// Frames to and from every peer, in order and exactly once, until the link ends for good.
#pragma once

#include <atomic>
#include <deque>
#include <functional>

#include "transport/pool.h"
#include "transport/zmq_dialer.h"
#include "transport/zmq_listener.h"
#include "transport/zmq_pacing.h"

namespace horosign::zmq {

struct Frame {
  enum class Kind : uint32_t { Welcome, Goodbye, Value, Letter, Grant, Data, Revoke };

  Kind kind;
  uint64_t channel = 0, tag = 0;
  std::string_view body{};  // Up to kChunkBytes.
};

// Each pair has a connection for each direction. A rank calls a peer and greets it, and from then
// on only receives there: libzmq says whose connection has broken to the caller alone, and this
// way that news comes after the peer's last frame. A peer answers a greeting once, so a connection
// that libzmq has silently made again carries nothing.
//
// For one thread at a time. Nothing waits.
class Links {
 public:
  // Returns false for a frame that no rank would send, which ends the link.
  using Sink = std::function<bool(int from, const Frame&)>;

  struct End {
    int peer;
    bool is_death;
    std::string cause;
    bool has_closed;  // It has said so itself. A link that merely broke proves nothing.
  };

  Links(const std::string& library, const Endpoint& first, int last_port,
        const std::optional<Keys>& keys, Sink sink);

  int port() const { return listener_.port(); }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(peers_.size()); }
  void dial(std::string job, int rank, const std::vector<Endpoint>& endpoints);
  // Whether each link either works both ways or never will.
  bool is_settled() const;
  // What is wrong with the links that have not worked yet. Empty if all have.
  std::string trouble() const;

  // Copies the frame, or drops it if the link has ended. Returns a mark for `has_sent`.
  uint64_t send(int to, const Frame& frame);
  // Whether libzmq has taken all up to that mark off its queue, or the link has ended.
  bool has_sent(int to, uint64_t mark) const;
  // How large a chunk that queue takes now, if any.
  size_t next_chunk(int to);
  // Gives the sink up to `most` frames.
  void receive(size_t most);
  // Admits and welcomes peers, and finds broken connections.
  void tend();

  // Each peer answers by ending its link. With an `error` it takes this rank for dead.
  void say_goodbye(const std::string& error);
  bool awaits_goodbyes() const;
  // In the order in which they came.
  const std::vector<End>& ends() const { return ends_; }
  bool has_ended(int peer) const { return peers_.at(peer).has_ended; }
  // As "10.0.0.2:5000".
  const std::string& address(int peer) const { return peers_.at(peer).address; }

 private:
  struct Peer {
    std::string address;
    std::string route;  // The listener's name for its connection, once it has greeted.
    bool has_answered = false, has_ended = false, was_told_goodbye = false;
    std::optional<Time> unroutable_since;
    uint32_t frames_sent = 0, frames_received = 0, frames_probed = 0;
    uint64_t queued_bytes = 0;
    std::atomic<uint64_t> sent_bytes{0};  // Of those. libzmq's thread adds to it.
    Pacing pacing;

    bool is_proven() const { return has_answered && !route.empty(); }
  };

  std::string greeting(int from, int to) const;
  void welcome(std::string_view route, std::string_view text);
  void probe();
  void take(int from, std::string_view message);
  void tell_goodbye(int peer, const std::string& error, bool is_closing);
  void end(End how);
  void end_as_broken(int peer, const std::string& what);

  Sink sink_;
  std::string job_;  // Empty until `dial`.
  int rank_ = 0;
  std::deque<Peer> peers_;  // By rank. Before the context, whose thread counts in them.
  std::vector<End> ends_;
  Time probed_at_ = now();
  const std::shared_ptr<Pool> pool_ = Pool::on_host();
  Context context_;
  Listener listener_;
  Dialer dialer_;
};

}  // namespace horosign::zmq

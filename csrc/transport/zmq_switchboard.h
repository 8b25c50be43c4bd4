// Sorts the frames of all links by channel, and feeds the links from the channels.
#pragma once

#include <set>

#include "transport/zmq_links.h"
#include "transport/zmq_streams.h"

namespace horosign::zmq {

// A channel carries one engine's messages. Its number is used once, so nothing that an earlier
// engine has left on its way can reach a later one.
//
// For one thread at a time. Nothing waits, and ranks are those of the launch.
class Switchboard {
 public:
  Switchboard(const std::string& library, const Endpoint& first, int last_port,
              const std::optional<Keys>& keys);

  // Moves what can be moved now.
  void pump();

  // Values belong to no channel.
  void send_value(int to, const std::string& topic, const std::string& value);
  std::optional<std::string> take_value(int from, const std::string& topic);

  void open(uint64_t channel);
  // Forgets the memory of its transfers, and drops whatever still comes.
  void close(uint64_t channel);
  void revoke(uint64_t channel, const std::string& reason);

  // The rest throw std::logic_error on a channel that is not open.
  // Returns a mark for Links::has_sent.
  uint64_t send_letter(uint64_t channel, int to, std::string_view text);
  std::optional<std::string> take_letter(uint64_t channel);
  // Adds the phase's bytes to `unfinished`, and takes them off as they are copied.
  void post(uint64_t channel, const Phase& phase, Tag tag, size_t& unfinished);
  // Throws LinkError with a place in `members` if the channel cannot go on. Unread letters come
  // first: a peer's last one may say that the fault was another's.
  void check(uint64_t channel, const std::vector<int>& members);

 private:
  struct Channel {
    bool is_open = false;  // Until then it keeps what faster peers send.
    std::map<int, Streams> streams;
    std::deque<std::string> letters;
    std::set<int> missed;  // Peers that had left when a letter was sent to them.
    std::optional<std::string> revoked;
  };

  bool take(int from, const Frame& frame);
  void feed();
  Channel& opened(uint64_t channel);
  Streams& streams(Channel& channel, int peer);

  std::map<uint64_t, Channel> channels_;
  std::set<uint64_t> closed_;
  std::multimap<std::pair<int, std::string>, std::string> values_;  // By sender and topic.
  Time tended_at_;

 public:
  Links links;
};

}  // namespace horosign::zmq

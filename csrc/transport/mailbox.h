// Control messages of any length, in order between each two ranks, over a host transport.
#pragma once

#include <deque>
#include <list>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "transport/transport.h"

namespace horosign {

class Mailbox {
 public:
  struct Letter {
    int from;
    std::string text;
  };

  Mailbox(Transport& transport, int rank, int size);

  // A letter to this rank itself never touches the transport.
  void send(int to, std::string text);
  std::optional<Letter> receive();
  // Whether every letter to another rank has left.
  bool sent();
  // Whether, besides, every letter to this rank itself has been read.
  bool flushed() { return sent() && to_self_.empty(); }
  // Withdraws the standing receive, so that the communicator can be freed.
  void close() { incoming_.reset(); }

  Traffic traffic;
  uint64_t letters_sent = 0;

 private:
  struct Outgoing {
    std::string frames;
    std::unique_ptr<Transfer> transfer;  // After the memory, so that it is dropped first.
  };

  Transport& transport_;
  int rank_, size_;
  std::deque<std::string> to_self_;
  std::list<Outgoing> outgoing_;
  std::unordered_map<int, std::string> unfinished_;  // The frames so far, by sender.
  std::vector<char> frame_;
  std::unique_ptr<Transfer> incoming_;
};

}  // namespace horosign

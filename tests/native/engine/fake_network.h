// MPI for ranks that are threads.
#pragma once

#include <list>
#include <mutex>
#include <random>

#include "transport/transport.h"

namespace horosign::testing {

// As in MPI, messages move only while their receiver polls, and match by sender and tag in order.
// Only control messages are buffered: any other is read when it is received, and not before.
class FakeNetwork {
 public:
  explicit FakeNetwork(int size) : inboxes_(size) {}

  std::unique_ptr<Transport> transport(int rank);
  // Whether no message is in flight and no receive stands.
  bool is_empty();

 private:
  class End;
  class Posted;

  struct Post {
    int from;
    Tag tag;
    void* data;
    size_t bytes;
    std::string buffered;
    bool done = false;
  };

  struct Inbox {
    std::list<std::shared_ptr<Post>> sends, receives;
  };

  void deliver(Inbox& inbox);

  std::mutex mutex_;  // Guards the rest, and every Post.
  std::vector<Inbox> inboxes_;
  std::minstd_rand delays_;
};

}  // namespace horosign::testing

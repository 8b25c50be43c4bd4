#include "fake_network.h"

#include <algorithm>
#include <cstring>

#include "check.h"

namespace horosign::testing {

class FakeNetwork::Posted final : public Transfer {
 public:
  Posted(FakeNetwork& network, int rank, const Phase& phase, Tag tag)
      : network_(network), rank_(rank) {
    const std::lock_guard lock(network.mutex_);
    for (const Message& message : phase.receives) {
      posts_.push_back(
          std::make_shared<Post>(Post{message.peer, tag, message.data, message.bytes, {}}));
      network.inboxes_[rank].receives.push_back(posts_.back());
    }
    for (const Message& message : phase.sends) {
      CHECK(message.peer != rank && message.bytes > 0);
      auto post = std::make_shared<Post>(Post{rank, tag, message.data, message.bytes, {}});
      network.inboxes_.at(message.peer).sends.push_back(post);
      if (tag == 0) {
        post->data = post->buffered.assign(static_cast<char*>(message.data), message.bytes).data();
      } else {
        posts_.push_back(post);
      }
    }
  }

  ~Posted() override {
    const std::lock_guard lock(network_.mutex_);
    for (const auto& post : posts_) {
      if (post->done) continue;
      network_.inboxes_[rank_].receives.remove(post);
      for (Inbox& inbox : network_.inboxes_) inbox.sends.remove(post);
    }
  }

  bool done() override {
    const std::lock_guard lock(network_.mutex_);
    network_.deliver(network_.inboxes_[rank_]);
    return std::all_of(posts_.begin(), posts_.end(), [](auto& post) { return post->done; });
  }

 private:
  FakeNetwork& network_;
  int rank_;
  std::vector<std::shared_ptr<Post>> posts_;
};

class FakeNetwork::End final : public Transport {
 public:
  End(FakeNetwork& network, int rank) : network_(network), rank_(rank) {}

  std::unique_ptr<Transfer> start(const Phase& phase, Tag tag) override {
    traffic.count(phase);
    return std::make_unique<Posted>(network_, rank_, phase, tag);
  }

 private:
  FakeNetwork& network_;
  int rank_;
};

// Each poll passes over a random third of the senders, so one's messages overtake another's.
void FakeNetwork::deliver(Inbox& inbox) {
  const int slow = static_cast<int>(delays_() % 3);
  for (auto place = inbox.sends.begin(); place != inbox.sends.end();) {
    Post& send = **place;
    auto match = inbox.receives.end();
    if (send.from % 3 != slow) {
      match = std::find_if(inbox.receives.begin(), match, [&](auto& receive) {
        return receive->tag == send.tag &&
               (receive->from == send.from || receive->from == kAnyPeer);
      });
    }
    if (match == inbox.receives.end()) {
      ++place;
      continue;
    }
    Post& receive = **match;
    CHECK(receive.from == kAnyPeer ? send.bytes <= receive.bytes : send.bytes == receive.bytes);
    std::memcpy(receive.data, send.data, send.bytes);
    send.done = receive.done = true;
    inbox.receives.erase(match);
    place = inbox.sends.erase(place);
  }
}

std::unique_ptr<Transport> FakeNetwork::transport(int rank) {
  return std::make_unique<End>(*this, rank);
}

bool FakeNetwork::is_empty() {
  const std::lock_guard lock(mutex_);
  return std::all_of(inboxes_.begin(), inboxes_.end(),
                     [](Inbox& inbox) { return inbox.sends.empty() && inbox.receives.empty(); });
}

}  // namespace horosign::testing

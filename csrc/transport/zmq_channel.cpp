#include "transport/zmq_channel.h"

#include <algorithm>

namespace horosign::zmq {
namespace {

// An engine polls all of its transfers in a row, and one pump serves them all.
constexpr std::chrono::microseconds kPumpInterval{5};

}  // namespace

template <typename IsDone>
bool Mesh::Channel::poll(IsDone is_done) {
  const Lock held(mesh_->mutex_);
  Switchboard& board = mesh_->board();
  if (is_done(board)) return true;
  if (now() - pumped_at_ < kPumpInterval) return false;
  board.pump();
  pumped_at_ = now();
  return is_done(board);
}

class Mesh::Channel::Payloads final : public Transfer {
 public:
  explicit Payloads(Channel& channel) : channel_(channel) {}

  ~Payloads() override {
    Lock held(channel_.mesh_->mutex_);
    if (unfinished == 0) return;
    held.unlock();
    channel_.close();
  }

  bool done() override {
    return channel_.poll([this](Switchboard& board) {
      if (unfinished > 0) board.check(channel_.number_, channel_.ranks_);
      return unfinished == 0;
    });
  }

  size_t unfinished = 0;  // Bytes. The mesh's lock guards it.

 private:
  Channel& channel_;
};

// Done only once they have left, since the process may exit then.
class Mesh::Channel::OutgoingLetters final : public Transfer {
 public:
  explicit OutgoingLetters(Channel& channel) : channel_(channel) {}

  bool done() override {
    return channel_.poll([this](Switchboard& board) {
      return std::all_of(marks.begin(), marks.end(), [&](const auto& mark) {
        return board.links.has_sent(mark.first, mark.second);
      });
    });
  }

  std::map<int, uint64_t> marks;  // By peer.

 private:
  Channel& channel_;
};

class Mesh::Channel::IncomingLetter final : public Transfer {
 public:
  IncomingLetter(Channel& channel, Message into) : channel_(channel), into_(into) {}

  bool done() override {
    has_come_ = has_come_ || channel_.poll([this](Switchboard& board) { return take(board); });
    return has_come_;
  }

 private:
  bool take(Switchboard& board) const {
    const std::optional<std::string> letter = board.take_letter(channel_.number_);
    if (!letter) {
      board.check(channel_.number_, channel_.ranks_);
      return false;
    }
    if (letter->size() > into_.bytes) throw std::runtime_error("a control message is too long");
    letter->copy(static_cast<char*>(into_.data), letter->size());
    return true;
  }

  Channel& channel_;
  const Message into_;
  bool has_come_ = false;
};

std::unique_ptr<Transfer> Mesh::Channel::start(const Phase& phase, Tag tag) {
  traffic.count(phase);
  if (tag == 0 && !phase.receives.empty()) {
    if (phase.receives.size() > 1 || phase.receives[0].peer != kAnyPeer || !phase.sends.empty()) {
      throw std::logic_error("a control message is received alone, and from any rank");
    }
    return std::make_unique<IncomingLetter>(*this, phase.receives[0]);
  }
  Phase launched = phase;
  for (auto* messages : {&launched.sends, &launched.receives}) {
    for (Message& message : *messages) message.peer = ranks_.at(message.peer);
  }
  if (tag != 0) {
    auto payloads = std::make_unique<Payloads>(*this);
    const Lock held(mesh_->mutex_);
    mesh_->board().post(number_, launched, tag, payloads->unfinished);
    return payloads;
  }
  auto letters = std::make_unique<OutgoingLetters>(*this);
  const Lock held(mesh_->mutex_);
  for (const Message& letter : launched.sends) {
    const std::string_view text(static_cast<const char*>(letter.data), letter.bytes);
    letters->marks[letter.peer] = mesh_->board().send_letter(number_, letter.peer, text);
  }
  return letters;
}

void Mesh::Channel::close() {
  if (mesh_->is_in_child()) return;
  const Lock held(mesh_->mutex_);
  if (mesh_->board_) mesh_->board_->close(number_);
}

}  // namespace horosign::zmq

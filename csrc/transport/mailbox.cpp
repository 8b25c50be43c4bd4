#include "transport/mailbox.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace horosign {
namespace {

// A frame says who sent it and how long it is, so that no MPI status has to be read.
struct Header {
  int32_t from;
  uint16_t bytes;
  uint16_t last;
};

// Below the size up to which MPIs send without first hearing from the receiver.
constexpr size_t kFrameBytes = 3968;
constexpr size_t kTextBytes = kFrameBytes - sizeof(Header);

}  // namespace

Mailbox::Mailbox(Transport& transport, int rank, int size)
    : transport_(transport), rank_(rank), size_(size), frame_(kFrameBytes) {}

void Mailbox::send(int to, std::string text) {
  if (to == rank_) return to_self_.push_back(std::move(text));
  std::string frames;
  for (size_t at = 0; at == 0 || at < text.size(); at += kTextBytes) {
    const size_t bytes = std::min(kTextBytes, text.size() - at);
    const Header header{rank_, static_cast<uint16_t>(bytes), at + bytes == text.size()};
    frames.append(reinterpret_cast<const char*>(&header), sizeof header).append(text, at, bytes);
  }
  Outgoing& letter = outgoing_.emplace_back(Outgoing{std::move(frames), nullptr});
  Phase phase;
  for (size_t at = 0; at < letter.frames.size(); at += kFrameBytes) {
    phase.sends.push_back(
        {to, letter.frames.data() + at, std::min(kFrameBytes, letter.frames.size() - at)});
  }
  try {
    letter.transfer = transport_.start(phase, 0);
  } catch (...) {
    outgoing_.pop_back();
    throw;
  }
  traffic.count(phase);
  ++letters_sent;
}

std::optional<Mailbox::Letter> Mailbox::receive() {
  if (!to_self_.empty()) {
    Letter letter{rank_, std::move(to_self_.front())};
    to_self_.pop_front();
    return letter;
  }
  while (size_ > 1) {
    if (!incoming_) incoming_ = transport_.start({{}, {{kAnyPeer, frame_.data(), kFrameBytes}}}, 0);
    if (!incoming_->done()) break;
    incoming_.reset();
    Header header;
    std::memcpy(&header, frame_.data(), sizeof header);
    if (header.from < 0 || header.from >= size_ || header.bytes > kTextBytes) {
      throw std::runtime_error("a control message arrived damaged");
    }
    traffic.bytes_received += sizeof header + header.bytes;
    transport_.traffic.bytes_received += sizeof header + header.bytes;
    std::string& text = unfinished_[header.from];
    text.append(frame_.data() + sizeof header, header.bytes);
    if (header.last) return Letter{header.from, std::exchange(text, {})};
  }
  return std::nullopt;
}

bool Mailbox::sent() {
  while (!outgoing_.empty() && outgoing_.front().transfer->done()) outgoing_.pop_front();
  return outgoing_.empty();
}

}  // namespace horosign

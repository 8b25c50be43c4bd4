#include "transport/zmq_switchboard.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace horosign::zmq {
namespace {

// What may come before its receive is posted, from all peers and from one.
constexpr size_t kEarlyBytes = 32 << 20, kMostEarlyBytesEach = 8 << 20;
// Between two batches the links are fed, so that they carry both ways at once.
constexpr size_t kFramesAtOnce = 64;
// Tending costs three system calls, and receiving one.
constexpr std::chrono::milliseconds kTendingInterval{2};

}  // namespace

Switchboard::Switchboard(const std::string& library, const Endpoint& first, int last_port,
                         const std::optional<Keys>& keys)
    : links(library, first, last_port, keys,
            [this](int from, const Frame& frame) { return take(from, frame); }) {}

void Switchboard::pump() {
  links.receive(kFramesAtOnce);
  feed();
  if (const Time time = now(); time - tended_at_ > kTendingInterval) {
    tended_at_ = time;
    links.tend();
  }
}

void Switchboard::feed() {
  // A chunk for each peer in turn, so that none has to wait for another's whole queue.
  for (bool has_fed = true; std::exchange(has_fed, false);) {
    for (auto& [number, channel] : channels_) {
      for (auto& [peer, streams] : channel.streams) {
        const size_t bytes = streams.has_sends() ? links.next_chunk(peer) : 0;
        if (bytes == 0) continue;
        const std::optional<Streams::Chunk> chunk = streams.take_chunk(bytes);
        if (!chunk) continue;
        links.send(peer, {Frame::Kind::Data, number, chunk->tag, chunk->bytes});
        has_fed = true;
      }
    }
  }
}

bool Switchboard::take(int from, const Frame& frame) {
  if (frame.kind == Frame::Kind::Value) {
    // Its tag is the length of the topic.
    if (frame.tag > frame.body.size()) return false;
    values_.emplace(std::pair(from, frame.body.substr(0, frame.tag)), frame.body.substr(frame.tag));
    return true;
  }
  if (closed_.count(frame.channel)) return true;
  Channel& channel = channels_[frame.channel];
  switch (frame.kind) {
    case Frame::Kind::Letter:
      channel.letters.emplace_back(frame.body);
      return true;
    case Frame::Kind::Data:
      return streams(channel, from).arrived(frame.tag, frame.body);
    case Frame::Kind::Grant: {
      int64_t bytes = 0;
      if (frame.body.size() == sizeof bytes) std::memcpy(&bytes, frame.body.data(), sizeof bytes);
      if (bytes > 0) streams(channel, from).granted(frame.tag, bytes);
      return bytes > 0;
    }
    case Frame::Kind::Revoke:
      if (!channel.revoked) channel.revoked = frame.body;
      return true;
    default:
      return false;
  }
}

void Switchboard::send_value(int to, const std::string& topic, const std::string& value) {
  const std::string body = topic + value;
  if (body.size() > kChunkBytes) {
    throw std::invalid_argument("a value of " + std::to_string(body.size()) + " bytes is too long");
  }
  const Frame frame{Frame::Kind::Value, 0, topic.size(), body};
  if (to == links.rank()) {
    take(to, frame);
  } else {
    links.send(to, frame);
  }
}

std::optional<std::string> Switchboard::take_value(int from, const std::string& topic) {
  const auto [first, last] = values_.equal_range({from, topic});
  if (first == last) return std::nullopt;
  return std::move(values_.extract(first).mapped());
}

void Switchboard::open(uint64_t channel) {
  if (closed_.count(channel) || std::exchange(channels_[channel].is_open, true)) {
    throw std::invalid_argument("channel " + std::to_string(channel) + " has been used before");
  }
}

void Switchboard::close(uint64_t channel) {
  channels_.erase(channel);
  closed_.insert(channel);
}

void Switchboard::revoke(uint64_t channel, const std::string& reason) {
  const Frame frame{Frame::Kind::Revoke, channel, 0,
                    std::string_view(reason).substr(0, kChunkBytes)};
  take(links.rank(), frame);
  for (int peer = 0; peer < links.size(); ++peer) links.send(peer, frame);
}

Switchboard::Channel& Switchboard::opened(uint64_t channel) {
  const auto found = channels_.find(channel);
  if (found == channels_.end()) throw std::logic_error("a closed channel was used");
  return found->second;
}

Streams& Switchboard::streams(Channel& channel, int peer) {
  const size_t early_bytes =
      std::clamp(kEarlyBytes / links.size(), kChunkBytes, kMostEarlyBytesEach);
  return channel.streams.try_emplace(peer, early_bytes).first->second;
}

uint64_t Switchboard::send_letter(uint64_t channel, int to, std::string_view text) {
  Channel& open = opened(channel);
  if (links.has_ended(to)) open.missed.insert(to);
  return links.send(to, {Frame::Kind::Letter, channel, 0, text});
}

std::optional<std::string> Switchboard::take_letter(uint64_t channel) {
  std::deque<std::string>& letters = opened(channel).letters;
  if (letters.empty()) return std::nullopt;
  std::string letter = std::move(letters.front());
  letters.pop_front();
  return letter;
}

void Switchboard::post(uint64_t channel, const Phase& phase, Tag tag, size_t& unfinished) {
  Channel& open = opened(channel);
  const auto piece = [&](const Message& message) {
    unfinished += message.bytes;
    return Streams::Piece{static_cast<char*>(message.data), message.bytes, &unfinished};
  };
  std::map<int, int64_t> grants;
  for (const Message& message : phase.receives) {
    if (message.bytes == 0) continue;
    streams(open, message.peer).receive(tag, piece(message));
    grants[message.peer] += message.bytes;
  }
  for (const auto& [peer, bytes] : grants) {
    const std::string_view body(reinterpret_cast<const char*>(&bytes), sizeof bytes);
    links.send(peer, {Frame::Kind::Grant, channel, tag, body});
  }
  for (const Message& message : phase.sends) {
    if (message.bytes > 0) streams(open, message.peer).send(tag, piece(message));
  }
  feed();
}

void Switchboard::check(uint64_t channel, const std::vector<int>& members) {
  Channel& open = opened(channel);
  if (!open.letters.empty()) return;
  for (const Links::End& end : links.ends()) {
    const auto member = std::find(members.begin(), members.end(), end.peer);
    if (member == members.end()) continue;
    if (end.is_death || open.missed.count(end.peer) || !streams(open, end.peer).is_idle()) {
      throw LinkError(static_cast<int>(member - members.begin()), end.cause);
    }
  }
  if (open.revoked) throw LinkError(kAnyPeer, *open.revoked);
}

}  // namespace horosign::zmq

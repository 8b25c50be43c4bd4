#include "transport/zmq_streams.h"

#include <algorithm>

namespace horosign::zmq {

void Streams::advance(Pieces& pieces, Pieces::iterator queue, size_t bytes) {
  Piece& piece = queue->second.front();
  piece.data += bytes;
  piece.bytes -= bytes;
  *piece.unfinished -= bytes;
  if (piece.bytes == 0) queue->second.pop_front();
  if (queue->second.empty()) pieces.erase(queue);
}

void Streams::granted(Tag tag, int64_t bytes) {
  int64_t& credit = credit_[tag];
  ahead_bytes_ -= std::max<int64_t>(-credit, 0);
  credit += bytes;
  ahead_bytes_ += std::max<int64_t>(-credit, 0);
  if (credit == 0) credit_.erase(tag);
}

std::optional<Streams::Chunk> Streams::take_chunk(size_t most) {
  for (auto queue = sends_.begin(); queue != sends_.end(); ++queue) {
    const Tag tag = queue->first;
    const auto credit = credit_.find(tag);
    const size_t asked_for = credit == credit_.end() ? 0 : std::max<int64_t>(credit->second, 0);
    const Piece piece = queue->second.front();
    const size_t bytes = std::min({piece.bytes, most, asked_for + early_bytes_ - ahead_bytes_});
    if (bytes == 0) continue;
    granted(tag, -static_cast<int64_t>(bytes));
    advance(sends_, queue, bytes);
    return Chunk{tag, {piece.data, bytes}};
  }
  return std::nullopt;
}

std::string_view Streams::deliver(Tag tag, std::string_view bytes) {
  for (Pieces::iterator queue;
       !bytes.empty() && (queue = receives_.find(tag)) != receives_.end();) {
    const Piece& piece = queue->second.front();
    const size_t copied = bytes.copy(piece.data, piece.bytes);
    bytes.remove_prefix(copied);
    advance(receives_, queue, copied);
  }
  return bytes;
}

void Streams::receive(Tag tag, Piece piece) {
  receives_[tag].push_back(piece);
  for (auto [kept, last] = early_.equal_range(tag); kept != last; kept = early_.erase(kept)) {
    std::string& bytes = kept->second;
    const size_t taken = bytes.size() - deliver(tag, bytes).size();
    kept_bytes_ -= taken;
    if (!bytes.erase(0, taken).empty()) return;
  }
}

bool Streams::arrived(Tag tag, std::string_view bytes) {
  bytes = deliver(tag, bytes);
  if (kept_bytes_ + bytes.size() > early_bytes_) return false;
  kept_bytes_ += bytes.size();
  if (!bytes.empty()) early_.emplace(tag, bytes);
  return true;
}

}  // namespace horosign::zmq

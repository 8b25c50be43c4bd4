#include "collectives/program.h"

#include <algorithm>
#include <chrono>

namespace horosign {
namespace {

// Small scratch is cut from blocks of this size, so a thousand fused tensors take few buffers.
constexpr size_t kBlockBytes = 64 << 10;

}  // namespace

Program::Program(Lane lane, std::vector<int> ranks, int position, Tag tag, size_t fusion_bytes)
    : lane_(lane),
      ranks_(std::move(ranks)),
      position_(position),
      tag_(tag),
      fusion_bytes_(fusion_bytes) {
  for (int i = 1; i < size(); ++i) peers_.push_back((position + i) % size());
}

std::byte* Program::scratch(size_t bytes) {
  bytes = (bytes + 15) / 16 * 16;
  if (bytes > kBlockBytes / 4) return buffers_.emplace_back(lane_.pool.take(bytes)).get();
  if (bytes > spare_bytes_) {
    spare_ = buffers_.emplace_back(lane_.pool.take(kBlockBytes)).get();
    spare_bytes_ = kBlockBytes;
  }
  spare_bytes_ -= bytes;
  return spare_ + spare_bytes_;
}

void Program::send(int phase, int to, const void* data, size_t bytes) {
  if (bytes) stages_[phase].phase.sends.push_back({ranks_[to], const_cast<void*>(data), bytes});
}

void Program::receive(int phase, int from, void* data, size_t bytes) {
  if (bytes) stages_[phase].phase.receives.push_back({ranks_[from], data, bytes});
}

void Program::after(int phase, std::function<void()> work) {
  stages_[phase].work.push_back(std::move(work));
}

void Program::copy_after(int phase, void* to, const void* from, size_t bytes) {
  if (bytes && to != from) stages_[phase].copies.push_back({to, from, bytes});
}

void Program::builtin(int phase, std::function<void()> call) {
  ++phases_used;
  after(phase, std::move(call));
}

void Program::copy(const std::vector<Copy>& copies) const {
  if (!copies.empty()) lane_.kernels.copy(copies.data(), copies.size(), lane_.stream);
}

// Both ends list a pair's messages in the same order, so both lay out the fused one alike.
void Program::fuse(std::vector<Message>& messages, std::vector<Copy>& copies, bool outgoing) {
  std::stable_sort(messages.begin(), messages.end(),
                   [](const Message& a, const Message& b) { return a.peer < b.peer; });
  std::vector<Message> fused;
  for (auto first = messages.begin(), last = first; first != messages.end(); first = last) {
    Message whole = *last++;
    while (last != messages.end() && last->peer == whole.peer &&
           std::max(first->bytes, last->bytes) <= kMaxFusedPieceBytes &&
           whole.bytes + last->bytes <= fusion_bytes_) {
      whole.bytes += (last++)->bytes;
    }
    if (last - first > 1) {
      std::byte* at = scratch(whole.bytes);
      whole.data = at;
      for (auto piece = first; piece != last; at += piece->bytes, ++piece) {
        copies.push_back(outgoing ? Copy{at, piece->data, piece->bytes}
                                  : Copy{piece->data, at, piece->bytes});
      }
    }
    fused.push_back(whole);
  }
  messages = std::move(fused);
}

std::unique_ptr<Transfer> Program::start(Stage& stage) {
  if (stage.phase.sends.empty() && stage.phase.receives.empty()) {
    return std::make_unique<AlreadyDone>();
  }
  if (fusion_bytes_) {
    std::vector<Copy> gathers;
    fuse(stage.phase.sends, gathers, true);
    fuse(stage.phase.receives, stage.copies, false);
    copy(gathers);
  }
  ++phases_used;
  return lane_.transport.start(stage.phase, tag_ + next_);
}

bool Program::advance() {
  using Clock = std::chrono::steady_clock;
  bool advanced = false;
  for (; next_ < kPhases; ++next_) {
    Stage& stage = stages_[next_];
    if (!stage.transfer) {
      stage.transfer = start(stage);
      advanced = true;
    }
    if (!stage.transfer->done()) break;
    const Clock::time_point began = Clock::now();
    copy(stage.copies);
    for (const auto& work : stage.work) work();
    work_seconds += std::chrono::duration<double>(Clock::now() - began).count();
    advanced = true;
  }
  return advanced;
}

Parts::Parts(const std::vector<int64_t>& counts) : starts_(1, 0) {
  for (const int64_t count : counts) starts_.push_back(starts_.back() + count);
}

Parts Parts::even(int64_t total, int parts) {
  std::vector<int64_t> counts(parts, total / parts);
  for (int64_t i = 0; i < total % parts; ++i) ++counts[i];
  return Parts(counts);
}

Parts Parts::times(int64_t factor) const {
  Parts scaled = *this;
  for (int64_t& start : scaled.starts_) start *= factor;
  return scaled;
}

void share_parts(Program& program, int phase, void* whole, const Parts& bytes) {
  auto* data = static_cast<std::byte*>(whole);
  const int me = program.position();
  for (const int peer : program.peers()) {
    program.send(phase, peer, data + bytes.first(me), bytes.count(me));
    program.receive(phase, peer, data + bytes.first(peer), bytes.count(peer));
  }
}

}  // namespace horosign

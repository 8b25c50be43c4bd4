// How many bytes may wait in libzmq's queue for one peer.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace horosign::zmq {

// A control message can wait behind one of these, and each costs a few system calls.
constexpr size_t kChunkBytes = 128 << 10;

// The queue holds what has left it in the last one or two periods. So the link stays busy between
// polls, while a control message waits there about that long on a link of any speed.
//
// After a pause nothing has left, and the queue starts from a floor. That is high on a fast link,
// where a message should go at once, and sinks when a link is seen to need longer than a period.
class Pacing {
 public:
  using Time = std::chrono::steady_clock::time_point;
  static constexpr std::chrono::milliseconds kPeriod{25};

  // The size of the next chunk, or 0, given all bytes that were `queued` and those of them `sent`.
  size_t next_chunk(uint64_t queued, uint64_t sent, Time time) {
    if (time - looked_at_ > kPeriod) look(queued, sent, time);
    const uint64_t room = std::clamp(sent - sent_earlier_, floor_, kMostBytes);
    return queued - sent < room ? std::min<uint64_t>(room / 4, kChunkBytes) : 0;
  }

 private:
  static constexpr uint64_t kLowestFloor = 16 << 10, kHighestFloor = 2 * kChunkBytes;
  static constexpr uint64_t kMostBytes = 8 << 20;
  static constexpr int kPausePeriods = 4;

  void look(uint64_t queued, uint64_t sent, Time time) {
    // In a pause the queue has drained too, for which the link may have needed several periods.
    const bool has_paused = time - looked_at_ > kPausePeriods * kPeriod;
    const uint64_t carried = (sent - sent_lately_) / (has_paused ? kPausePeriods : 1);
    const bool is_behind = sent < queued_lately_;
    floor_ =
        std::clamp(is_behind ? carried : std::max(floor_, carried), kLowestFloor, kHighestFloor);
    // After a pause, how fast the link was before it says nothing.
    sent_earlier_ = has_paused ? sent : sent_lately_;
    sent_lately_ = sent;
    queued_lately_ = queued;
    looked_at_ = time;
  }

  uint64_t floor_ = kHighestFloor;
  uint64_t queued_lately_ = 0, sent_lately_ = 0, sent_earlier_ = 0;  // At the last two looks.
  Time looked_at_;
};

}  // namespace horosign::zmq

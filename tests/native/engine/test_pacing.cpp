// ZeroMQ's queue for a peer, on a simulated link that is polled every millisecond.
#include <deque>

#include "check.h"
#include "transport/zmq_pacing.h"

namespace horosign::testing {
namespace {

struct PacedLink {
  zmq::Pacing pacing;
  zmq::Pacing::Time time{std::chrono::hours(1)};
  uint64_t queued = 0, sent = 0;
  double wire_bytes = 0;
  std::deque<size_t> chunks;

  // Feeds it without end. Returns the most bytes that have waited.
  uint64_t run(int milliseconds, double bytes_per_second, bool feeds = true) {
    uint64_t most = 0;
    for (; milliseconds > 0; --milliseconds, time += std::chrono::milliseconds(1)) {
      while (const size_t bytes = feeds ? pacing.next_chunk(queued, sent, time) : 0) {
        queued += chunks.emplace_back(bytes);
      }
      most = std::max(most, queued - sent);
      wire_bytes = std::min<double>(wire_bytes + bytes_per_second / 1000, queued);
      for (; !chunks.empty() && sent + chunks.front() <= wire_bytes; chunks.pop_front()) {
        sent += chunks.front();
      }
    }
    return most;
  }
};

TEST(the_queue_holds_under_a_tenth_of_a_second_and_keeps_the_link_full) {
  for (const double megabits : {2.4, 5., 10., 20., 40., 100., 1000.}) {
    const double rate = megabits * 1e6 / 8;
    PacedLink link;
    link.run(3000, rate);
    link.run(1000, rate, false);
    const uint64_t before = link.sent;
    CHECK(link.run(2000, rate) < 0.1 * rate);
    CHECK(link.sent - before > 0.98 * 2 * rate);
  }
}

TEST(a_fast_link_takes_256_kib_at_once_even_after_a_stall) {
  PacedLink link;
  link.run(200, 0);
  link.run(200, 1e9);
  link.run(1000, 1e9, false);
  CHECK(link.run(1, 1e9) == 2 * zmq::kChunkBytes);
}

}  // namespace
}  // namespace horosign::testing

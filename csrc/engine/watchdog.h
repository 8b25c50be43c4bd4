// Tells a late rank from a frozen one, and reports operations that do not get matched.
#pragma once

#include <set>

#include "engine/decisions.h"

namespace horosign {

// Ends this engine, and through an Abort the others.
struct Fatal : std::runtime_error {
  Fatal(Failure failure, const std::string& error) : std::runtime_error(error), failure(failure) {}
  Failure failure;
};

// Silence is counted in ticks and not read off a clock, so a job that is suspended as a whole and
// later resumed blames nobody.
class Watchdog {
 public:
  explicit Watchdog(const Settings& settings);

  // Whether a tick is due. Waits younger than a tick are not worth a ping.
  bool tick(Clock::time_point now);
  double tick_seconds() const { return tick_seconds_; }
  Clock::time_point old_before() const { return tick_before_; }
  bool is_old(Clock::time_point since) const { return since <= tick_before_; }

  // Once a tick, with the ranks that this one waits for. Returns those to ping. Warns of one
  // that is silent for long, and throws Fatal when it has not answered for the timeout.
  std::vector<int> watch(const std::set<int>& ranks);
  void heard(int rank);
  void answered(int rank, const Pong& pong);
  bool expects_answers() const { return !silent_ticks_.empty(); }

  // On rank 0, once a tick. Returns a warning of stalls if one is due, and throws Fatal for one
  // that must end the job.
  std::string review(const std::vector<Wait>& waits);

 private:
  void warn_of_silence(int rank, int ticks) const;
  std::set<int> deadlocked_ranks(const std::vector<Wait>& waits) const;

  const Settings& settings_;
  double tick_seconds_;
  Clock::time_point last_tick_ = Clock::now(), tick_before_ = last_tick_,
                    last_warning_ = last_tick_;
  std::map<int, int> silent_ticks_;  // Of the ranks that owe a Pong.
  std::map<int, double> blocked_seconds_;
};

}  // namespace horosign

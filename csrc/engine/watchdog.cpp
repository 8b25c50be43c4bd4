#include "engine/watchdog.h"

#include <algorithm>
#include <cmath>

#include "engine/words.h"

namespace horosign {
namespace {

// Lists the waits, oldest first, that are at least `seconds` old.
std::string report(const std::vector<Wait>& waits, double seconds) {
  constexpr size_t kMostNamed = 20;
  std::string text;
  for (size_t i = 0; i < waits.size() && seconds_since(waits[i].since) >= seconds; ++i) {
    if (i == kMostNamed) return text + "; and " + std::to_string(waits.size() - i) + " more";
    text += (i ? "; " : "") + waits[i].label + " on " + rank_list(waits[i].waiting) +
            " has waited " + std::to_string(static_cast<int64_t>(seconds_since(waits[i].since))) +
            " s for " + rank_list(waits[i].missing);
  }
  return text;
}

const char kAdvice[] =
    ". Every rank must make the same calls in the same order. Where ranks can differ in their "
    "number of backward passes, call optimizer.synchronize() before clipping, unscaling or any "
    "blocking collective";

}  // namespace

Watchdog::Watchdog(const Settings& settings) : settings_(settings), tick_seconds_(1) {
  for (const double limit : {settings.timeout_seconds, settings.stall_warning_seconds,
                             settings.stall_shutdown_seconds}) {
    if (limit > 0) tick_seconds_ = std::min(tick_seconds_, limit / 5);
  }
}

bool Watchdog::tick(Clock::time_point now) {
  if (seconds_since(last_tick_, now) < tick_seconds_) return false;
  tick_before_ = std::exchange(last_tick_, now);
  return true;
}

std::vector<int> Watchdog::watch(const std::set<int>& ranks) {
  for (auto& [rank, ticks] : silent_ticks_) {
    if (++ticks * tick_seconds_ < settings_.timeout_seconds) {
      if (ranks.count(rank)) warn_of_silence(rank, ticks);
      continue;
    }
    const std::string at = settings_.addresses.empty() ? "" : " at " + settings_.addresses.at(rank);
    throw Fatal(Failure::RankLost,
                rank_on_host(settings_, rank) + " does not answer: its engine" + at +
                    " has been silent for " + number_text(settings_.timeout_seconds) +
                    " s (HOROSIGN_TIMEOUT_SECONDS), so the process is frozen or the link to it is "
                    "cut; check that host and its network");
  }
  std::vector<int> unasked;
  for (const int rank : ranks) {
    if (silent_ticks_.emplace(rank, 0).second) unasked.push_back(rank);
  }
  return unasked;
}

// The sequencer cannot tell of this: it sees no wait in a transfer, and may itself be frozen.
void Watchdog::warn_of_silence(int rank, int ticks) const {
  const long period = std::lround(settings_.stall_warning_seconds / tick_seconds_);
  if (period == 0 || ticks % period != 0) return;
  warn(settings_,
       "rank " + std::to_string(settings_.rank) + " waits for " + rank_on_host(settings_, rank) +
           ", which has been silent for " + std::to_string(std::lround(ticks * tick_seconds_)) +
           " s, so it is frozen or cut off; the job ends after " +
           number_text(settings_.timeout_seconds) + " s of silence (HOROSIGN_TIMEOUT_SECONDS)");
}

void Watchdog::heard(int rank) {
  const auto silent = silent_ticks_.find(rank);
  if (silent != silent_ticks_.end()) silent->second = 0;
}

void Watchdog::answered(int rank, const Pong& pong) {
  silent_ticks_.erase(rank);
  blocked_seconds_[rank] = pong.blocked_seconds;
}

// Of the ranks blocked for the whole timeout, drops each that a rank outside the set could still
// release, until only those that wait for each other are left.
std::set<int> Watchdog::deadlocked_ranks(const std::vector<Wait>& waits) const {
  std::set<int> stuck;
  for (const Wait& wait : waits) {
    for (const int rank : wait.waiting) {
      const auto blocked = blocked_seconds_.find(rank);
      if (blocked != blocked_seconds_.end() && blocked->second >= settings_.timeout_seconds) {
        stuck.insert(rank);
      }
    }
  }
  for (size_t before = 0; !stuck.empty() && stuck.size() != before;) {
    before = stuck.size();
    for (const Wait& wait : waits) {
      if (std::none_of(wait.missing.begin(), wait.missing.end(),
                       [&](int rank) { return stuck.count(rank); })) {
        for (const int rank : wait.waiting) stuck.erase(rank);
      }
    }
  }
  return stuck;
}

std::string Watchdog::review(const std::vector<Wait>& waits) {
  const std::set<int> stuck = deadlocked_ranks(waits);
  blocked_seconds_.clear();
  if (!stuck.empty()) {
    throw Fatal(Failure::Other, "deadlock: " + rank_list({stuck.begin(), stuck.end()}) +
                                    " have blocked on different operations for " +
                                    number_text(settings_.timeout_seconds) +
                                    " s (HOROSIGN_TIMEOUT_SECONDS): " + report(waits, 0) + kAdvice);
  }
  if (waits.empty()) return {};
  const double longest = seconds_since(waits.front().since);
  const double shutdown = settings_.stall_shutdown_seconds;
  if (shutdown > 0 && longest >= shutdown) {
    throw Fatal(Failure::Other, "stalled past HOROSIGN_STALL_SHUTDOWN_TIME_SECONDS: " +
                                    report(waits, shutdown) + kAdvice);
  }
  const double warning = settings_.stall_warning_seconds;
  if (warning == 0 || longest < warning || seconds_since(last_warning_) < warning) return {};
  last_warning_ = Clock::now();
  // Younger waits are named too: they are often where the missing ranks are.
  return "stalled: " + report(waits, tick_seconds_) + kAdvice;
}

}  // namespace horosign

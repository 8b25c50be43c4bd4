// Rank 0's table of requests, which gives each operation its place in the one order of launches.
#pragma once

#include <set>
#include <unordered_map>

#include "engine/rounds.h"

namespace horosign {

class Sequencer {
 public:
  explicit Sequencer(const Settings& settings)
      : settings_(settings), decisions_(settings.fusion_bytes) {}

  void submit(int rank, Request request);
  // The rank will submit no more. What it has submitted can still complete.
  void leave(int rank);

  std::map<int, Decide> take_decisions() { return decisions_.take(); }
  std::vector<Wait> waits() const;
  bool all_left() const { return left_.size() == settings_.population(); }
  // Whether ranks have used it for operations in which rank 0 has no part, and so may again.
  bool serves_others() const { return serves_others_; }

 private:
  struct Entry {
    std::vector<int> members;
    Requests requests;
    Clock::time_point since;
  };

  // Returns whether the entry is done with.
  bool settle(Entry& entry);
  void settle_all();
  void decide(const Requests& requests);
  // Why an operation cannot have `rank` among its members, or nothing.
  std::string absence(int rank, const std::string& label, bool needs_it) const;
  void check_members(Rounds& rounds);

  const Settings& settings_;
  Decisions decisions_;
  std::unordered_map<std::string, Entry> entries_;
  std::map<std::string, Rounds> rounds_;
  std::set<int> joined_, left_;
  bool serves_others_ = false;
};

}  // namespace horosign

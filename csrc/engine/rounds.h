// The sequencer's account of one optimizer's asynchronous rounds.
#pragma once

#include <deque>

#include "engine/decisions.h"
#include "engine/matching.h"

namespace horosign {

// Every member keeps some Verdict requests submitted, each of which takes the next verdict; one
// that has none left is as far behind as it may be, and holds the others up. A Ballot is discarded
// at once or joins the open round. When every member has sent Flush and no ballot is left, each
// one's next Verdict ends without a launch, to mark the end. A Withdrawal instead takes its
// sender out for good, and ends the Verdicts that it has left.
class Rounds {
 public:
  explicit Rounds(const RankSet& members) : members_(members.list()) {}

  void submit(int rank, Request request, Decisions& decisions);
  // Fails all that waits, when a member can no longer take part.
  void refuse_all(const std::string& error, Decisions& decisions, Failure failure = Failure::Other);
  void list_waits(std::vector<Wait>& waits) const;

  const std::vector<int>& members() const { return members_; }
  bool all_withdrawn() const { return withdrawn_ == members_.size(); }

 private:
  // Counts a ballot of `rank`, and says whether it is one that a straggler must forfeit.
  bool count_cast(int rank);
  bool has_quorum() const;
  std::vector<int> members_behind() const;
  void close_round(Decisions& decisions);
  void end_flush(Decisions& decisions);
  void withdraw(int rank, uint64_t id, Decisions& decisions);
  uint64_t take_verdict_id(int rank);
  std::vector<int64_t> discards_by_member();

  std::vector<int> members_;
  std::map<int, std::deque<Request>> verdicts_;
  Requests ballots_, flushes_;
  std::map<int, int64_t> commits_, discards_;  // Ballots accepted and discarded, by rank.
  // Since the last flush, by rank: ballots cast, and further ones that a straggler will forfeit.
  std::map<int, int64_t> casts_, forfeits_;
  size_t withdrawn_ = 0;
  int64_t all_commits_ = 0;
  Clock::time_point since_;  // When the ballots and flushes began to wait.
};

}  // namespace horosign

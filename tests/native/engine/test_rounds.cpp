// The sequencer's account of asynchronous rounds, with no engine around it.
#include "check.h"
#include "engine/sequencer.h"

namespace horosign::testing {
namespace {

using Ranks = std::vector<int>;

class Table {
 public:
  // Every rank starts with `backlog` Verdicts submitted.
  Table(int size, int quorum, double discard_lag, int backlog)
      : quorum_(quorum), discard_lag_(discard_lag) {
    settings_.hosts.assign(size, "node");
    for (int rank = 0; rank < size; ++rank) members_.add(rank);
    for (int i = 0; i < size * backlog; ++i) submit(i % size, Kind::Verdict);
  }

  uint64_t submit(int rank, Kind kind, int64_t commits_seen = 0, int64_t words = 3) {
    Request request;
    request.id = ++last_id_;
    request.members = members_;
    request.name = "w";
    request.details = BallotRequest{words,        {},      commits_seen,
                                    discard_lag_, quorum_, "from " + std::to_string(rank)};
    if (kind == Kind::Verdict) request.details = VerdictRequest{};
    if (kind == Kind::Flush) request.details = FlushRequest{};
    sequencer.submit(rank, request);
    collect();
    return request.id;
  }

  uint64_t cast(int rank, int64_t commits_seen = 0) {
    return submit(rank, Kind::Ballot, commits_seen);
  }

  bool discards(int rank, int64_t commits_seen) {
    const auto answer = answers.find(cast(rank, commits_seen));
    return answer != answers.end() &&
           std::holds_alternative<DiscardedOutcome>(answer->second.details);
  }

  void collect() {
    std::vector<Ranks> rounds;
    size_t told = 0;
    for (auto& [rank, decide] : sequencer.take_decisions()) {
      std::vector<Ranks> own;
      for (Launch& launch : decide.launches) {
        for (Outcome& outcome : launch.outcomes) {
          CHECK_THAT(ended_.insert(outcome.id).second, "A request was answered twice.");
          if (launch.number == 0) {
            answers[outcome.id] = outcome;
            continue;
          }
          const auto& verdict = std::get<VerdictOutcome>(outcome.details);
          CHECK(launch.ranks.bits == members_.bits && verdict.words == 3);
          RankSet voters;
          for (const Report& report : verdict.reports) voters.add(report.ranks.list().at(0));
          CHECK(voters.has(rank) == (verdict.ballot_id != 0));
          own.push_back(voters.list());
        }
      }
      if (own.empty()) continue;
      CHECK(told++ == 0 || own == rounds);
      rounds = own;
    }
    CHECK(told == 0 || told == settings_.hosts.size());
    closed.insert(closed.end(), rounds.begin(), rounds.end());
  }

  bool waits_for(const Ranks& missing) const {
    const std::vector<Wait> waits = sequencer.waits();
    return waits.size() == 1 && waits[0].missing == missing;
  }

 private:
  Settings settings_;
  RankSet members_;
  int quorum_;
  double discard_lag_;
  uint64_t last_id_ = 0;
  std::set<uint64_t> ended_;

 public:
  Sequencer sequencer{settings_};
  std::vector<Ranks> closed;            // The voters of each round, as every rank was told.
  std::map<uint64_t, Outcome> answers;  // To requests that ended without a launch, by id.
};

TEST(a_round_closes_at_its_quorum) {
  Table table(4, 3, 100, 2);
  table.cast(3);
  table.cast(0);
  CHECK(table.closed.empty() && table.waits_for({1, 2}));
  table.cast(1);
  CHECK((table.closed == std::vector<Ranks>{{0, 1, 3}}) && table.sequencer.waits().empty());
  table.cast(2);
  CHECK(table.closed.size() == 1);
}

TEST(a_ballot_is_discarded_from_the_lag_on_and_not_before) {
  for (const double limit : {3.0, 2.5}) {
    Table table(2, 1, limit, 10);
    for (int i = 0; i < 2; ++i) CHECK(!table.discards(0, 0));
    CHECK(!table.discards(1, 0));  // Two behind.
    CHECK(!table.discards(0, 1));
    CHECK(table.discards(1, 0));  // Three behind.
    CHECK(table.closed.size() == 4);
    CHECK(!table.discards(1, 1));  // Two behind, having applied one.
    CHECK(table.closed.size() == 5);
  }
}

TEST(neither_own_nor_discarded_ballots_count_as_lag) {
  Table table(2, 1, 1, 10);
  for (int i = 0; i < 5; ++i) {
    CHECK(!table.discards(0, 0));
    CHECK(table.discards(1, i));
  }
  CHECK(!table.discards(1, 5));
}

TEST(a_rank_with_a_full_backlog_holds_the_others_up) {
  Table table(3, 1, 100, 2);
  for (int i = 0; i < 3; ++i) {
    table.cast(0);
    for (const int rank : {0, 1}) table.submit(rank, Kind::Verdict);
  }
  CHECK(table.closed.size() == 2 && table.waits_for({2}));
  table.cast(1);
  table.submit(2, Kind::Verdict);
  CHECK((table.closed == std::vector<Ranks>{{0}, {0}, {0, 1}}));
}

TEST(a_second_ballot_for_one_round_is_refused) {
  Table table(2, 2, 100, 1);
  table.cast(0);
  CHECK(contains(table.answers[table.cast(0)].error(), "while this rank's last one waits"));
  table.cast(1);
  CHECK((table.closed == std::vector<Ranks>{{0, 1}}));
}

TEST(a_flush_lowers_the_quorum_and_ends_when_all_have_flushed) {
  Table table(3, 3, 100, 3);
  table.cast(0);
  table.cast(1);
  const uint64_t first = table.submit(2, Kind::Flush);
  CHECK((table.closed == std::vector<Ranks>{{0, 1}}));
  table.submit(1, Kind::Flush);
  table.cast(0);
  CHECK(table.closed.size() == 2 && table.answers.empty() && table.waits_for({0}));
  table.submit(0, Kind::Flush);
  // Each rank's Flush and its third Verdict, which marks the end.
  CHECK(table.answers.size() == 6 && table.answers.count(first) && table.answers.count(7));
  for (const auto& [id, answer] : table.answers) CHECK(answer.failure() == Failure::None);

  for (const int rank : {0, 1, 2}) table.submit(rank, Kind::Verdict);
  table.cast(0);
  table.cast(1);
  CHECK_THAT(table.closed.size() == 2, "The quorum is whole again after a flush.");
}

TEST(a_rank_that_flushes_behind_its_ballot_still_counts_toward_the_quorum) {
  Table table(2, 2, 100, 2);
  table.cast(0);
  table.submit(0, Kind::Flush);
  CHECK(table.closed.empty() && table.waits_for({1}));
  table.cast(1);
  CHECK((table.closed == std::vector<Ranks>{{0, 1}}));
}

TEST(a_flush_waits_for_a_rank_with_no_verdict_left_to_mark_its_end) {
  Table table(2, 1, 100, 1);
  table.cast(0);
  table.submit(0, Kind::Verdict);
  for (const int rank : {0, 1}) table.submit(rank, Kind::Flush);
  CHECK(table.answers.empty() && table.waits_for({1}));
  table.submit(1, Kind::Verdict);
  CHECK(table.answers.size() == 4);
}

TEST(ballots_that_differ_fail_the_round_as_a_mismatch) {
  Table table(2, 2, 100, 1);
  table.cast(0);
  table.submit(1, Kind::Ballot, 0, 4);
  CHECK(table.closed.empty() && table.answers.size() == 4);
  for (const auto& [id, answer] : table.answers) {
    CHECK(answer.failure() == Failure::Mismatch && contains(answer.error(), "with 32 bytes"));
  }
}

TEST(a_rank_that_leaves_fails_what_waits_in_the_rounds) {
  Table table(3, 3, 100, 1);
  table.cast(0);
  table.sequencer.leave(2);
  table.collect();
  table.cast(1);
  CHECK(table.closed.empty() && table.answers.size() == 5);
  for (const auto& [id, answer] : table.answers) {
    CHECK(contains(answer.error(), "rank 2 on node has shut down"));
  }
}

}  // namespace
}  // namespace horosign::testing

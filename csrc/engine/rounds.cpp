#include "engine/rounds.h"

#include <algorithm>

#include "engine/words.h"

namespace horosign {
namespace {

const BallotRequest& as_ballot(const Request& request) {
  return std::get<BallotRequest>(request.details);
}

}  // namespace

void Rounds::submit(int rank, Request request, Decisions& decisions) {
  if (request.is<WithdrawalRequest>()) return withdraw(rank, request.id, decisions);
  if (ballots_.empty() && flushes_.empty()) since_ = Clock::now();
  if (request.is<VerdictRequest>()) {
    verdicts_[rank].push_back(std::move(request));
  } else if (request.is<FlushRequest>()) {
    flushes_[rank] = std::move(request);
  } else if (ballots_.count(rank)) {
    decisions.refuse(rank, request, label(request) + " came while this rank's last one waits");
  } else if (count_cast(rank) || all_commits_ - commits_[rank] - as_ballot(request).commits_seen >=
                                     as_ballot(request).discard_lag) {
    ++discards_[rank];
    decisions.answer(rank, request.id, DiscardedOutcome{});
  } else {
    ++all_commits_;
    ++commits_[rank];
    ballots_[rank] = std::move(request);
  }
  if (has_quorum() && members_behind().empty()) close_round(decisions);
  if (flushes_.size() == members_.size() && ballots_.empty() && members_behind().empty()) {
    end_flush(decisions);
  }
}

bool Rounds::count_cast(int rank) {
  // Ranks that wait in a flush commit nothing, so no ballot lags behind them, and nothing would
  // keep those that are left from pulling the weights to the optimum of their own data.
  const int64_t casts = ++casts_[rank];
  size_t further = 0;
  for (const auto& [other, flush] : flushes_) further += casts_[other] > casts;
  if (further >= members_.size() - flushes_.size()) {
    ++forfeits_[rank];
    return true;
  }
  // Beyond their last step a rank has more data than they had, which should count. Forfeiting as
  // many again costs little if it has kept pace, and still holds off one that is far behind.
  if (forfeits_[rank] == 0) return false;
  --forfeits_[rank];
  return true;
}

bool Rounds::has_quorum() const {
  if (ballots_.empty()) return false;
  const size_t quorum = as_ballot(ballots_.begin()->second).quorum;
  // A rank that has flushed casts no more, but its last ballot may be in this round.
  size_t voters = members_.size();
  for (const auto& [rank, flush] : flushes_) voters -= !ballots_.count(rank);
  return ballots_.size() >= std::min(quorum, voters);
}

std::vector<int> Rounds::members_behind() const {
  std::vector<int> behind;
  for (const int rank : members_) {
    const auto verdicts = verdicts_.find(rank);
    if (verdicts == verdicts_.end() || verdicts->second.empty()) behind.push_back(rank);
  }
  return behind;
}

uint64_t Rounds::take_verdict_id(int rank) {
  const uint64_t id = verdicts_[rank].front().id;
  verdicts_[rank].pop_front();
  return id;
}

std::vector<int64_t> Rounds::discards_by_member() {
  std::vector<int64_t> discards;
  for (const int rank : members_) discards.push_back(discards_[rank]);
  return discards;
}

void Rounds::withdraw(int rank, uint64_t id, Decisions& decisions) {
  ++withdrawn_;
  while (!verdicts_[rank].empty())
    decisions.answer(rank, take_verdict_id(rank), NoVerdictOutcome{});
  decisions.answer(rank, id, PlainOutcome{});
}

void Rounds::close_round(Decisions& decisions) {
  if (const auto fault = find_fault(ballots_))
    return refuse_all(fault->error, decisions, fault->failure);
  const Request& first = ballots_.begin()->second;
  for (const int rank : members_) {
    if (verdicts_[rank].front().on_gpu() == first.on_gpu()) continue;
    return refuse_all("ranks " + std::to_string(rank) + " and " +
                          std::to_string(ballots_.begin()->first) + " hold the model of " +
                          label(first) + " on different kinds of device; use one on all ranks",
                      decisions, Failure::Mismatch);
  }
  const VerdictOutcome shared{
      as_ballot(first).words, as_ballot(first).exchange, gather_reports(ballots_), 0, {}};
  std::map<int, Outcome> outcomes;
  Placement placement{};
  // A verdict is asked for long before its round, so the ballots know better.
  for (const auto& [rank, ballot] : ballots_) placement = std::max(placement, ballot.placement);
  for (const int rank : members_) {
    placement = std::max(placement, verdicts_[rank].front().placement);
    VerdictOutcome own = shared;
    if (ballots_.count(rank)) own.ballot_id = ballots_[rank].id;
    if (rank == members_.front()) own.discards = discards_by_member();
    outcomes[rank] = {take_verdict_id(rank), std::move(own)};
  }
  decisions.launch(std::move(outcomes), placement, first.bytes());
  ballots_.clear();
  since_ = Clock::now();
}

void Rounds::end_flush(Decisions& decisions) {
  for (const auto& [rank, flush] : flushes_) {
    decisions.answer(rank, take_verdict_id(rank), NoVerdictOutcome{});
    decisions.answer(rank, flush.id, FlushOutcome{discards_by_member()});
  }
  flushes_.clear();
  casts_.clear();
  forfeits_.clear();
}

void Rounds::refuse_all(const std::string& error, Decisions& decisions, Failure failure) {
  // These will be in no rank's weights, so they must not make later ballots look late.
  for (const auto& [rank, ballot] : ballots_) --commits_[rank], --all_commits_;
  for (Requests* requests : {&ballots_, &flushes_}) {
    for (const auto& [rank, request] : *requests) decisions.refuse(rank, request, error, failure);
    requests->clear();
  }
  for (const auto& [rank, verdicts] : verdicts_) {
    for (const Request& request : verdicts) decisions.refuse(rank, request, error, failure);
  }
  verdicts_.clear();
  casts_.clear();
  forfeits_.clear();
}

void Rounds::list_waits(std::vector<Wait>& waits) const {
  if (ballots_.empty() && flushes_.empty()) return;
  Wait wait{label((ballots_.empty() ? flushes_ : ballots_).begin()->second), since_, {}, {}};
  for (const int rank : members_) {
    (ballots_.count(rank) || flushes_.count(rank) ? wait.waiting : wait.missing).push_back(rank);
  }
  if (has_quorum() || wait.missing.empty()) wait.missing = members_behind();
  waits.push_back(std::move(wait));
}

}  // namespace horosign

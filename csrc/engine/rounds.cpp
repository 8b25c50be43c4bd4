#include "engine/rounds.h"

#include <algorithm>

#include "engine/words.h"

namespace horosign {

void Rounds::submit(int rank, Request request, Decisions& decisions) {
  if (request.kind == Kind::Flush && request.quiet) return withdraw(rank, request.id, decisions);
  if (ballots_.empty() && flushes_.empty()) since_ = Clock::now();
  if (request.kind == Kind::Verdict) {
    verdicts_[rank].push_back(std::move(request));
  } else if (request.kind == Kind::Flush) {
    flushes_[rank] = std::move(request);
  } else if (ballots_.count(rank)) {
    decisions.refuse(rank, request, label(request) + " came while this rank's last one waits");
  } else if (all_commits_ - commits_[rank] - request.commits_seen >= request.discard_lag) {
    ++discards_[rank];
    Outcome discarded;
    discarded.id = request.id;
    discarded.numbers = {1};
    decisions.answer(rank, std::move(discarded));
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

bool Rounds::has_quorum() const {
  if (ballots_.empty()) return false;
  const size_t quorum = ballots_.begin()->second.quorum;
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

void Rounds::add_discards(Outcome& outcome) {
  for (const int rank : members_) outcome.numbers.push_back(discards_[rank]);
}

void Rounds::withdraw(int rank, uint64_t id, Decisions& decisions) {
  ++withdrawn_;
  Outcome end;
  while (!verdicts_[rank].empty()) {
    end.id = take_verdict_id(rank);
    decisions.answer(rank, end);
  }
  end.id = id;
  decisions.answer(rank, std::move(end));
}

void Rounds::close_round(Decisions& decisions) {
  const Outcome fault = find_fault(ballots_);
  if (fault.failure != Failure::None) return refuse_all(fault.error, decisions, fault.failure);
  const Request& first = ballots_.begin()->second;
  for (const int rank : members_) {
    if (verdicts_[rank].front().on_gpu == first.on_gpu) continue;
    return refuse_all("ranks " + std::to_string(rank) + " and " +
                          std::to_string(ballots_.begin()->first) + " hold the model of " +
                          label(first) + " on different kinds of device; use one on all ranks",
                      decisions, Failure::Mismatch);
  }
  Outcome shared;
  shared.notes = gather_notes(ballots_);  // These also tell who the voters are.
  shared.numbers = {first.tensors.at(0).numel(), static_cast<int64_t>(first.exchange)};
  std::map<int, Outcome> outcomes;
  for (const int rank : members_) {
    Outcome& outcome = outcomes[rank] = shared;
    outcome.id = take_verdict_id(rank);
    if (ballots_.count(rank)) outcome.ballot_id = ballots_[rank].id;
    if (rank == members_.front()) add_discards(outcome);
  }
  decisions.launch(std::move(outcomes), first.on_gpu, first.tensors[0].bytes());
  ballots_.clear();
  since_ = Clock::now();
}

void Rounds::end_flush(Decisions& decisions) {
  for (const auto& [rank, flush] : flushes_) {
    Outcome end;
    end.id = take_verdict_id(rank);
    decisions.answer(rank, end);
    end.id = flush.id;
    add_discards(end);
    decisions.answer(rank, std::move(end));
  }
  flushes_.clear();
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

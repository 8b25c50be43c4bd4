#include "engine/decisions.h"

namespace horosign {

void Decisions::answer(int rank, uint64_t id, Outcome::Details details) {
  answers_[rank].outcomes.push_back({id, std::move(details)});
}

void Decisions::refuse(int rank, const Request& request, std::string error, Failure failure) {
  answer(rank, request.id, FailedOutcome{failure, std::move(error)});
}

void Decisions::launch(std::map<int, Outcome> outcomes, Placement placement, size_t bytes) {
  RankSet ranks;
  for (const auto& [rank, outcome] : outcomes) ranks.add(rank);
  const bool small = bytes <= kMaxFusedPieceBytes && fusion_bytes_ > 0;
  const bool fuses = small && ranks.bits == open_ranks_.bits && placement == open_placement_ &&
                     open_bytes_ + bytes <= fusion_bytes_;
  if (!fuses) {
    ++number_;
    open_ranks_ = small ? ranks : RankSet();
    open_placement_ = placement;
    open_bytes_ = 0;
  }
  open_bytes_ += bytes;
  for (auto& [rank, outcome] : outcomes) {
    std::vector<Launch>& launches = launches_[rank].launches;
    if (!fuses) launches.push_back({number_, ranks, {}, placement});
    launches.back().outcomes.push_back(std::move(outcome));
  }
}

std::map<int, Decide> Decisions::take() {
  for (auto& [rank, answers] : answers_) launches_[rank].launches.push_back(std::move(answers));
  answers_.clear();
  open_ranks_ = {};
  if (!launches_.empty()) last_decided_ = Clock::now();
  return std::exchange(launches_, {});
}

}  // namespace horosign

#include "engine/sequencer.h"

#include <algorithm>

#include "engine/words.h"

namespace horosign {
namespace {

// A joined rank is simply left out of these: to a sum, that is the same as adding zeros.
bool goes_on_without_joined(const Request& request) {
  return request.is<BarrierRequest, AllreduceRequest>();
}

bool is_optional(const Requests::value_type& own) {
  const auto* mean = std::get_if<MeanRequest>(&own.second.details);
  return mean && mean->is_optional;
}

size_t payload_bytes(const Request& request) {
  if (!request.is<MajorityVoteRequest>()) return request.bytes();
  size_t bytes = 0;
  for (const TensorType& tensor : request.tensors) bytes += tensor.numel() / 4;
  return bytes;
}

// What every member is told alike about requests that fit together.
Outcome::Details shared_details(const Requests& requests) {
  const Request& first = requests.begin()->second;
  if (first.report()) return ReportsOutcome{gather_reports(requests)};
  if (!first.is<AllgatherRequest>()) return PlainOutcome{};
  RowsOutcome gathered;
  for (size_t i = 0; i < first.tensors.size(); ++i) {
    for (const auto& [rank, request] : requests) {
      gathered.rows.push_back(request.tensors[i].shape.at(0));
    }
  }
  return gathered;
}

RowsOutcome alltoall_rows(const Requests& requests, size_t position) {
  RowsOutcome received;
  for (const auto& [sender, request] : requests) {
    received.rows.push_back(std::get<AlltoallRequest>(request.details).splits.at(position));
  }
  return received;
}

}  // namespace

void Sequencer::submit(int rank, Request request) {
  serves_others_ = serves_others_ || !request.members.has(settings_.rank);
  if (request.is_of_rounds()) {
    const auto place = rounds_.try_emplace(match_key(request), request.members).first;
    place->second.submit(rank, std::move(request), decisions_);
    check_members(place->second);
    if (place->second.all_withdrawn()) rounds_.erase(place);
    return;
  }
  const auto [place, is_new] = entries_.try_emplace(match_key(request));
  Entry& entry = place->second;
  if (is_new) entry = {request.members.list(), {}, Clock::now()};
  if (entry.requests.count(rank)) {
    return decisions_.refuse(rank, request, label(request) + " is already in flight on this rank");
  }
  const bool joins = request.is<JoinRequest>();
  entry.requests[rank] = std::move(request);
  if (!joins) {
    if (settle(entry)) entries_.erase(place);
    return;
  }
  joined_.insert(rank);
  if (entry.requests.size() == entry.members.size()) {
    for (const auto& [member, join] : entry.requests) {
      decisions_.answer(member, join.id, JoinOutcome{rank});
    }
    entries_.erase(place);
  }
  settle_all();
  if (joined_.size() == settings_.population()) joined_.clear();
}

void Sequencer::leave(int rank) {
  left_.insert(rank);
  settle_all();
}

void Sequencer::settle_all() {
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    entry = settle(entry->second) ? entries_.erase(entry) : std::next(entry);
  }
  for (auto& [key, rounds] : rounds_) check_members(rounds);
}

std::string Sequencer::absence(int rank, const std::string& label, bool needs_it) const {
  if (left_.count(rank)) {
    return rank_on_host(settings_, rank) + " has shut down, but " + label +
           " waits for it; every rank must make the same calls, so look at why it ended early";
  }
  if (needs_it && joined_.count(rank)) {
    return label + " needs rank " + std::to_string(rank) +
           ", which has called join(); only allreduce, averaging and barriers go on without it";
  }
  return {};
}

void Sequencer::check_members(Rounds& rounds) {
  if (left_.empty() && joined_.empty()) return;
  for (const int rank : rounds.members()) {
    const std::string error = absence(rank, "an asynchronous vote", true);
    if (!error.empty()) return rounds.refuse_all(error, decisions_);
  }
}

bool Sequencer::settle(Entry& entry) {
  const Request& first = entry.requests.begin()->second;
  bool complete = entry.requests.size() == entry.members.size();
  if (!complete && !(joined_.empty() && left_.empty())) {
    complete = true;
    for (const int member : entry.members) {
      if (entry.requests.count(member)) continue;
      const bool needs_it = !goes_on_without_joined(first) && !first.awaits_joined();
      const std::string error = absence(member, label(first), needs_it);
      if (!error.empty()) {
        for (const auto& [rank, request] : entry.requests) {
          decisions_.refuse(rank, request, error);
          if (request.is<JoinRequest>()) joined_.erase(rank);
        }
        return true;
      }
      complete = complete && joined_.count(member) && !first.awaits_joined();
    }
  }
  if (complete) decide(entry.requests);
  return complete;
}

void Sequencer::decide(const Requests& requests) {
  const Request& first = requests.begin()->second;
  if (std::all_of(requests.begin(), requests.end(), is_optional)) {
    for (const auto& [rank, own] : requests) decisions_.answer(rank, own.id, DiscardedOutcome{});
    return;
  }
  const std::optional<FailedOutcome> fault = find_fault(requests);
  const Outcome::Details shared = fault ? *fault : shared_details(requests);
  if (fault || first.is<BarrierRequest>()) {
    for (const auto& [rank, request] : requests) decisions_.answer(rank, request.id, shared);
    return;
  }
  std::map<int, Outcome> outcomes;
  Placement placement{};
  size_t bytes = 0, position = 0;
  for (const auto& [rank, request] : requests) {
    outcomes[rank] = {request.id,
                      first.is<AlltoallRequest>() ? alltoall_rows(requests, position) : shared};
    bytes = std::max(bytes, payload_bytes(request));
    placement = std::max(placement, request.placement);
    ++position;
  }
  decisions_.launch(std::move(outcomes), placement, bytes);
}

std::vector<Wait> Sequencer::waits() const {
  std::vector<Wait> waits;
  for (const auto& [key, entry] : entries_) {
    const Request& first = entry.requests.begin()->second;
    if (first.quiet) continue;
    Wait& wait = waits.emplace_back(Wait{label(first), entry.since, {}, {}});
    for (const int rank : entry.members) {
      if (entry.requests.count(rank)) {
        wait.waiting.push_back(rank);
      } else if (!joined_.count(rank) || first.awaits_joined()) {
        wait.missing.push_back(rank);
      }
    }
    // Ranks with more data may rightly work on for hours while the others have joined.
    if (first.is<JoinRequest>()) wait.since = std::max(wait.since, decisions_.last_decided());
  }
  for (const auto& [key, rounds] : rounds_) rounds.list_waits(waits);
  std::sort(waits.begin(), waits.end(), [](auto& a, auto& b) { return a.since < b.since; });
  return waits;
}

}  // namespace horosign

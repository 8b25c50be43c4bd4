// What the sequencer tells one rank about one of its requests. `fields` lists what travels.
#pragma once

#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "collectives/vote.h"
#include "engine/rank_set.h"

namespace horosign {

// The Python package holds the same numbers.
enum class Failure : uint8_t {
  None,
  Other,
  Mismatch,
  NonFinite,
  RankLost,  // A rank is silent: it may be frozen, or cut off.
  RankDied,  // A transfer failed because its peer is gone.
};

// A report and all who sent it. Ranks nearly always say the same, so an answer does not grow with
// N.
struct Report {
  std::string text;
  RankSet ranks;

  auto fields() { return std::tie(text, ranks); }
};

// Success, with nothing to tell.
struct PlainOutcome {
  auto fields() { return std::tie(); }
};

// Of any request.
struct FailedOutcome {
  Failure failure = Failure::Other;
  std::string error;

  auto fields() { return std::tie(failure, error); }
};

// Of an allgather or an alltoall.
struct RowsOutcome {
  std::vector<int64_t> rows;  // From each member, tensor after tensor.

  std::vector<int64_t> of_tensor(size_t tensor, size_t members) const {
    return {rows.begin() + tensor * members, rows.begin() + (tensor + 1) * members};
  }
  auto fields() { return std::tie(rows); }
};

// Of a barrier or a cast.
struct ReportsOutcome {
  std::vector<Report> reports;

  auto fields() { return std::tie(reports); }
};

struct JoinOutcome {
  int32_t last_rank = 0;

  auto fields() { return std::tie(last_rank); }
};

// Of a ballot that came too late to count, or of a mean that no member needs.
struct DiscardedOutcome {
  auto fields() { return std::tie(); }
};

struct VerdictOutcome {
  int64_t words = 0;  // Of one plane.
  Exchange exchange{};
  std::vector<Report> reports;    // Their senders are the voters.
  uint64_t ballot_id = 0;         // This rank's ballot in the round, or 0.
  std::vector<int64_t> discards;  // Each member's so far. Only the first member is told.

  auto fields() { return std::tie(words, exchange, reports, ballot_id, discards); }
};

// Of a request for a verdict, at the end of a flush or after a withdrawal.
struct NoVerdictOutcome {
  auto fields() { return std::tie(); }
};

struct FlushOutcome {
  std::vector<int64_t> discards;  // Each member's so far.

  auto fields() { return std::tie(discards); }
};

struct Outcome {
  using Details =
      std::variant<PlainOutcome, FailedOutcome, RowsOutcome, ReportsOutcome, JoinOutcome,
                   DiscardedOutcome, VerdictOutcome, NoVerdictOutcome, FlushOutcome>;

  uint64_t id = 0;  // The request's.
  Details details;

  Failure failure() const {
    const auto* failed = std::get_if<FailedOutcome>(&details);
    return failed ? failed->failure : Failure::None;
  }
  std::string error() const {
    const auto* failed = std::get_if<FailedOutcome>(&details);
    return failed ? failed->error : "";
  }

  auto fields() { return std::tie(id, details); }
};

}  // namespace horosign

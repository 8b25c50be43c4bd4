// Whether the ranks' requests for one operation fit together.
#pragma once

#include <map>
#include <optional>

#include "engine/messages.h"

namespace horosign {

using Requests = std::map<int, Request>;  // By rank.

// Why the operation must not run, if there is a reason.
std::optional<FailedOutcome> find_fault(const Requests& requests);

// The distinct reports, of requests that have one; none if all are empty.
std::vector<Report> gather_reports(const Requests& requests);

// Equal for two requests exactly when they are for the same operation, or the same series of
// rounds.
std::string match_key(const Request& request);

}  // namespace horosign

// Whether the ranks' requests for one operation fit together.
#pragma once

#include <map>

#include "engine/messages.h"

namespace horosign {

using Requests = std::map<int, Request>;  // By rank.

// An outcome with a failure and its reason, or with none.
Outcome find_fault(const Requests& requests);

// The distinct notes; none if all are empty.
std::vector<Note> gather_notes(const Requests& requests);

// Equal for two requests exactly when they are for the same operation.
std::string match_key(const Request& request);

}  // namespace horosign

// How the engine names things to people, and its log.
#pragma once

#include "engine/messages.h"
#include "engine/settings.h"

namespace horosign {

// allreduce 'loss', or unnamed allreduce #3. horosign's own operations bring their whole label.
std::string label(const Request& request);
// rank 2 on node7
std::string rank_on_host(const Settings& settings, int rank);
// rank 2, or ranks 0, 2, 3. A long list is cut short.
std::string rank_list(const std::vector<int>& ranks);
std::string number_text(double value);

void warn(const Settings& settings, const std::string& text);

}  // namespace horosign

#include "engine/words.h"

#include <cstdio>
#include <ctime>

namespace horosign {

std::string label(const Request& request) {
  static const char* const kKinds[] = {"allreduce",     "allgather", "broadcast", "alltoall",
                                       "reducescatter", "barrier",   "join",      "cast",
                                       "ballot",        "verdict",   "flush",     "mean"};
  const std::string kind = request.is<MajorityVoteRequest>()
                               ? "majority_vote"
                               : kKinds[static_cast<int>(request.kind())];
  if (request.count < 0) return kind + " '" + request.name + "'";
  if (request.name.empty()) return "unnamed " + kind + " #" + std::to_string(request.count);
  return request.name;
}

std::string rank_on_host(const Settings& settings, int rank) {
  return "rank " + std::to_string(rank) + " on " + settings.hosts.at(rank);
}

std::string rank_list(const std::vector<int>& ranks) {
  constexpr size_t kMostNamed = 16;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (i == kMostNamed) return text + " and " + std::to_string(ranks.size() - i) + " more";
    text += (i ? ", " : "") + std::to_string(ranks[i]);
  }
  return text;
}

std::string number_text(double value) {
  char text[32];
  std::snprintf(text, sizeof text, "%.15g", value);
  return text;
}

void warn(const Settings& settings, const std::string& text) {
  if (!settings.log_warnings) return;
  char stamp[32] = "";
  const std::time_t now = std::time(nullptr);
  std::tm local;
  if (settings.log_time) std::strftime(stamp, sizeof stamp, "%F %T ", localtime_r(&now, &local));
  const std::string line = stamp + ("horosign: warning: " + text) + "\n";
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace horosign

// What the sequencer has decided and not yet sent.
#pragma once

#include <map>
#include <utility>

#include "engine/messages.h"
#include "engine/settings.h"

namespace horosign {

// An operation that some ranks have submitted and others still owe.
struct Wait {
  std::string label;
  Clock::time_point since;
  std::vector<int> waiting, missing;
};

class Decisions {
 public:
  explicit Decisions(size_t fusion_bytes) : fusion_bytes_(fusion_bytes) {}

  // Ends one rank's request without a launch.
  void answer(int rank, uint64_t id, Outcome::Details details);
  void refuse(int rank, const Request& request, std::string error,
              Failure failure = Failure::Other);
  // Numbers an operation, in one launch with the one before if both are small and run alike.
  void launch(std::map<int, Outcome> outcomes, Placement placement, size_t bytes);

  std::map<int, Decide> take();
  Clock::time_point last_decided() const { return last_decided_; }

 private:
  size_t fusion_bytes_;
  uint64_t number_ = 0;
  Clock::time_point last_decided_;
  std::map<int, Decide> launches_;
  std::map<int, Launch> answers_;

  // The last launch, while it can take more. No ranks if it cannot.
  RankSet open_ranks_;
  Placement open_placement_{};
  size_t open_bytes_ = 0;
};

}  // namespace horosign

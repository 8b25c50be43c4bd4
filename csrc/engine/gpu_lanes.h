// The engine's stream and buffers on this rank's GPU, and the transport for each group of ranks.
#pragma once

#include <map>
#include <optional>

#include "collectives/program.h"
#include "engine/rank_set.h"
#include "engine/settings.h"
#include "transport/nccl.h"

namespace horosign {

// Gives NCCL's functions, or throws std::runtime_error with the reason why there are none.
using NcclFinder = std::function<nccl::Api()>;

class GpuLanes {
 public:
  // How a group's bytes travel. No transport and no refusal: the members are still agreeing.
  struct Route {
    Transport* transport = nullptr;
    std::string refusal;
    bool over_nccl = false;         // Known before NCCL has connected.
    NcclTransport* nccl = nullptr;  // The transport, if it is NCCL.
  };

  // Tags that `route` uses.
  static constexpr int kTags = 2;

  GpuLanes(Gpu& gpu, Lane host, const Settings& settings, const NcclFinder& find_nccl);

  // Every member asks at the same launch, and again until it has an answer.
  Route route(const RankSet& ranks, bool nccl_is_taken, int position, Tag tag);
  bool knows(const RankSet& ranks, bool nccl_is_taken) const {
    return groups_.count({ranks.bits, nccl_is_taken});
  }
  Lane lane(Transport& transport) const;
  const GpuStream& stream() const { return *stream_; }
  Pool& pinned() const { return *pinned_; }

  // Throws if NCCL has failed in the background.
  void check();
  void abort();
  bool aborted() const;
  Traffic nccl_traffic() const;
  Pool::Usage usage() const;

 private:
  // What each member tells the others before the choice.
  struct Offer {
    GpuTransport wish;
    char gpu[63];
    char why_no_nccl[192];
  };

  struct Group {
    std::vector<Offer> offers;
    nccl::UniqueId id{};
    std::unique_ptr<Program> talk;  // Over the host: first the offers, then NCCL's id.
    std::unique_ptr<NcclTransport> nccl;
    Route route;
  };

  void choose(Group& group, const std::vector<int>& ranks, bool nccl_is_taken, int position);

  Lane host_;
  const Settings& settings_;
  std::shared_ptr<GpuStream> stream_;  // Shared with buffers that outlive the engine.
  std::shared_ptr<Pool> memory_, pinned_;
  std::unique_ptr<Transport> staged_;
  std::optional<nccl::Api> nccl_;
  Offer offer_{};
  std::map<std::pair<std::string, bool>, Group> groups_;  // By ranks, and whether NCCL is taken.
};

}  // namespace horosign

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
    bool over_nccl = false;  // Known before NCCL has connected.
  };

  // Tags that `route` uses.
  static constexpr int kTags = 2;

  GpuLanes(Gpu& gpu, Lane host, const Settings& settings, const NcclFinder& find_nccl);

  // Every member asks at the same launch, and again until it has an answer.
  Route route(const RankSet& ranks, int position, Tag tag);
  bool knows(const RankSet& ranks) const { return groups_.count(ranks.bits); }
  Lane lane(Transport& transport) const;
  // Of a group whose route is over NCCL.
  NcclTransport& nccl(const RankSet& ranks) const { return *groups_.at(ranks.bits).nccl; }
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

  void choose(Group& group, const std::vector<int>& ranks, int position);

  Lane host_;
  const Settings& settings_;
  std::shared_ptr<GpuStream> stream_;  // Shared with buffers that outlive the engine.
  std::shared_ptr<Pool> memory_, pinned_;
  std::unique_ptr<Transport> staged_;
  std::optional<nccl::Api> nccl_;
  Offer offer_{};
  std::map<std::string, Group> groups_;
};

}  // namespace horosign

#include "engine/gpu_lanes.h"

#include "collectives/dense.h"
#include "engine/words.h"
#include "transport/staged.h"

namespace horosign {

GpuLanes::GpuLanes(Gpu& gpu, Lane host, const Settings& settings, const NcclFinder& find_nccl)
    : host_(host),
      settings_(settings),
      stream_(std::make_shared<GpuStream>(gpu)),
      memory_(std::make_shared<Pool>(
          [stream = stream_](size_t bytes) { return stream->gpu.allocate(bytes, stream->handle); },
          [stream = stream_](void* memory) { stream->gpu.release(memory, stream->handle); })),
      pinned_(std::make_shared<Pool>([&gpu](size_t bytes) { return gpu.allocate_pinned(bytes); },
                                     [&gpu](void* memory) { gpu.release_pinned(memory); },
                                     Pool::Trim::WhenAsked)),
      staged_(staged_transport(host.transport, *stream_, *pinned_)) {
  offer_.wish = settings.gpu_transport;
  gpu.uuid().copy(offer_.gpu, sizeof offer_.gpu - 1);
  try {
    nccl_ = find_nccl();
  } catch (const std::runtime_error& error) {
    std::string(error.what()).copy(offer_.why_no_nccl, sizeof offer_.why_no_nccl - 1);
  }
}

Lane GpuLanes::lane(Transport& transport) const {
  return {stream_->gpu.kernels(), stream_->handle, *memory_, transport};
}

// Every member comes to the same choice from the same offers.
void GpuLanes::choose(Group& group, const std::vector<int>& ranks, bool nccl_is_taken,
                      int position) {
  std::string no_library, shared_gpu, in_the_clear;
  bool spans_hosts = false;
  std::map<GpuTransport, int> wishes;
  std::map<std::string, int> users;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const Offer& offer = group.offers[i];
    wishes.emplace(offer.wish, ranks[i]);
    if (offer.why_no_nccl[0]) {
      no_library = "rank " + std::to_string(ranks[i]) + " has no NCCL (" + offer.why_no_nccl + ")";
    }
    const auto [user, is_first] = users.emplace(offer.gpu, ranks[i]);
    if (!is_first) shared_gpu = rank_list({user->second, ranks[i]}) + " share a GPU";
    if (settings_.hosts[ranks[i]] == settings_.hosts[ranks[0]]) continue;
    spans_hosts = true;
    if (settings_.encrypts) {
      in_the_clear =
          "HOROSIGN_SECRET is set, and NCCL would send in the clear between the hosts of " +
          rank_list({ranks[0], ranks[i]});
    }
  }
  const std::string& unfit = in_the_clear.empty() ? no_library : in_the_clear;
  if (wishes.count(GpuTransport::Nccl)) {
    // A shared GPU is left for NCCL to judge, as it accepts one under NCCL_HOSTID.
    const std::string obstacle =
        wishes.count(GpuTransport::Mpi)
            ? "rank " + std::to_string(wishes[GpuTransport::Mpi]) + " has it set to mpi"
            : unfit;
    group.route.over_nccl = obstacle.empty();
    if (!group.route.over_nccl) {
      group.route.refusal = "HOROSIGN_GPU_TRANSPORT is nccl, but " + obstacle +
                            "; unset it, or set it to mpi on every rank";
    }
    return;
  }
  // Between the hosts of a ZeroMQ job, NCCL would need ports and addresses of its own.
  const bool is_meant_to_stage = wishes.count(GpuTransport::Mpi) ||
                                 (spans_hosts && (settings_.is_over_zeromq() || nccl_is_taken));
  std::string obstacle = unfit.empty() ? shared_gpu : unfit;
  if (obstacle.empty() && nccl_is_taken) {
    obstacle =
        "torch.distributed or voters=\"hosts\" uses NCCL on these GPUs already, and two "
        "communicators at once can deadlock";
  }
  group.route.over_nccl = obstacle.empty() && !is_meant_to_stage;
  if (group.route.over_nccl) return;
  group.route.transport = staged_.get();
  if (position == 0 && !is_meant_to_stage) {
    const std::string carrier = settings_.is_over_zeromq() ? "ZeroMQ" : "MPI";
    warn(settings_, "CUDA tensors travel through pinned memory and " + carrier +
                        ", not NCCL, because " + obstacle +
                        "; HOROSIGN_GPU_TRANSPORT=mpi chooses this without a warning");
  }
}

GpuLanes::Route GpuLanes::route(const RankSet& members, bool nccl_is_taken, int position, Tag tag) {
  const auto [place, is_new] = groups_.try_emplace({members.bits, nccl_is_taken});
  Group& group = place->second;
  if (group.route.transport || !group.route.refusal.empty()) return group.route;
  const std::vector<int> ranks = members.list();
  if (ranks.size() == 1) return group.route = {staged_.get(), {}};
  if (is_new) {
    group.offers.resize(ranks.size());
    group.talk = std::make_unique<Program>(host_, ranks, position, tag, 0);
    allgather(*group.talk, &offer_, group.offers.data(),
              Parts(std::vector<int64_t>(ranks.size(), sizeof(Offer))));
  }
  group.talk->advance();
  if (!group.talk->finished()) return group.route;
  if (!group.route.over_nccl) {
    choose(group, ranks, nccl_is_taken, position);
    if (group.route.over_nccl) {
      if (position == 0) nccl_->require(nccl_->GetUniqueId(&group.id), "ncclGetUniqueId");
      group.talk = std::make_unique<Program>(host_, ranks, position, tag + 1, 0);
      broadcast(*group.talk, &group.id, sizeof group.id, 0, true);
    }
    return group.route;
  }
  if (!group.nccl) {
    group.nccl = std::make_unique<NcclTransport>(*nccl_, *stream_, group.id, ranks, position,
                                                 settings_.nccl_slice_bytes);
  }
  if (group.nccl->connected()) group.route.transport = group.route.nccl = group.nccl.get();
  return group.route;
}

void GpuLanes::check() {
  for (auto& [ranks, group] : groups_) {
    if (group.nccl) group.nccl->check();
  }
}

void GpuLanes::abort() {
  for (auto& [ranks, group] : groups_) {
    if (group.nccl) group.nccl->abort();
  }
}

bool GpuLanes::aborted() const {
  for (const auto& [ranks, group] : groups_) {
    if (group.nccl && !group.nccl->aborted()) return false;
  }
  return true;
}

Traffic GpuLanes::nccl_traffic() const {
  Traffic total;
  for (const auto& [ranks, group] : groups_) {
    if (!group.nccl) continue;
    total.bytes_sent += group.nccl->traffic.bytes_sent;
    total.bytes_received += group.nccl->traffic.bytes_received;
  }
  return total;
}

Pool::Usage GpuLanes::usage() const {
  const Pool::Usage memory = memory_->usage(), pinned = pinned_->usage();
  return {memory.bytes + pinned.bytes, memory.allocations + pinned.allocations};
}

}  // namespace horosign

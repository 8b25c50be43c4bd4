#include "engine/runner.h"

#include <algorithm>

#include "engine/translate.h"
#include "engine/words.h"

namespace horosign {
namespace {

// Whether another launch may start beside those running. There are enough at once to keep a link
// busy, and few enough to bound scratch memory, which grows with their bytes. Since every rank
// starts launches in one order, holding later ones back cannot deadlock, whatever the others hold.
bool has_room(int running, size_t running_bytes) {
  // One of an optimizer's buckets can be 32 MB, and alone it leaves the link idle while it is
  // summed.
  if (running < 4) return running_bytes < 256 << 20;
  return running < 64 && running_bytes < 32 << 20;
}

constexpr int kTagsPerLaunch = Program::kPhases + GpuLanes::kTags;

// NCCL nearly always takes a launch within this time, so the engine need not come back for it.
constexpr std::chrono::microseconds kQueueingTime{500};

}  // namespace

Runner::Runner(Transport& host, const Kernels& kernels, const Settings& settings,
               NcclFinder find_nccl)
    : settings_(settings),
      find_nccl_(std::move(find_nccl)),
      host_{kernels, nullptr, *pool_, host} {}

Runner::~Runner() {
  abort();
  if (queueing_.valid()) queueing_.wait();  // For the program that it uses.
}

GpuLanes& Runner::gpu_lanes(Gpu& gpu) {
  if (!gpu_) gpu_ = std::make_unique<GpuLanes>(gpu, host_, settings_, find_nccl_);
  return *gpu_;
}

// A vote is packed before it is requested, so that a NaN stops it before any tensor changes.
void Runner::prepare(OperationPtr operation) {
  if (!operation->request.is<MajorityVoteRequest>())
    return prepared.push_back(std::move(operation));
  const size_t count = operation->request.tensors.size();
  if (!operation->gpu) {
    const Clock::time_point began = Clock::now();
    std::vector<int32_t> flags(count);
    pack_vote(*operation, host_, flags.data());
    stats_.pack_seconds += seconds_since(began);
    return packed(std::move(operation), flags.data());
  }
  Gpu& gpu = *operation->gpu;
  GpuLanes& lanes = gpu_lanes(gpu);
  const Lane lane = lanes.lane(host_.transport);
  const size_t bytes = count * sizeof(int32_t);
  Packing& packing = packing_.emplace_back(
      Packing{operation, lanes.pinned().take(bytes), lane.pool.take(bytes), nullptr});
  std::fill_n(packing.flags.get(), bytes, std::byte{0});
  operation->produced->hold(lane.stream);
  gpu.transfer(packing.device_flags.get(), packing.flags.get(), bytes, lane.stream);
  pack_vote(*operation, lane, reinterpret_cast<int32_t*>(packing.device_flags.get()));
  gpu.transfer(packing.flags.get(), packing.device_flags.get(), bytes, lane.stream);
  packing.fence = std::make_unique<Fence>(gpu, lane.stream);
}

void Runner::packed(OperationPtr operation, const int32_t* flags) {
  const int32_t* end = flags + operation->request.tensors.size();
  const int32_t* flagged = std::find(flags, end, 1);
  if (flagged != end)
    std::get<MajorityVoteRequest>(operation->request.details).nonfinite = flagged - flags;
  prepared.push_back(std::move(operation));
}

void Runner::launch(Launch launch, std::vector<OperationPtr> operations,
                    std::vector<OperationPtr> ballots) {
  if (runs_.empty()) busy_since_ = Clock::now();
  Run& run = runs_.emplace_back();
  run.number = launch.number;
  run.ranks = std::move(launch.ranks);
  run.nccl_is_taken = launch.placement == Placement::GpuWithNcclTaken;
  run.operations = std::move(operations);
  run.ballots = std::move(ballots);
  for (const OperationPtr& operation : run.operations) {
    // Only what is the same on every member may count, as the route depends on it.
    const Request& request = operation->request;
    if (!request.is<AllgatherRequest, AlltoallRequest>()) run.bytes += request.bytes();
  }
}

bool Runner::start(Run& run, bool only_nccl_before) {
  const std::vector<int> ranks = run.ranks.list();
  const auto position =
      static_cast<int>(std::find(ranks.begin(), ranks.end(), settings_.rank) - ranks.begin());
  const Tag tag = 1 + run.number * kTagsPerLaunch;
  Gpu* gpu = run.operations.front()->gpu;
  const GpuLanes::Route& route = run.route;
  if (gpu) {
    // Making a communicator waits for the device, so no other may be at work.
    const bool is_known = gpu_lanes(*gpu).knows(run.ranks, run.nccl_is_taken);
    if (!is_known && &run != &runs_.front()) return false;
    run.route = gpu_->route(run.ranks, run.nccl_is_taken, position, tag + Program::kPhases);
    if (!route.transport && route.refusal.empty()) return false;
    // NCCL's kernels hold up the stream until the peers come. That must not keep an earlier
    // launch, which one of them could be waiting for, from ending.
    if (route.over_nccl && !only_nccl_before) return false;
    for (const auto* operations : {&run.operations, &run.ballots}) {
      for (const OperationPtr& operation : *operations) {
        operation->produced->hold(gpu_->stream().handle);
        if (route.transport) continue;
        operation->outcome.details = FailedOutcome{Failure::Other, route.refusal};
      }
    }
    if (!route.transport) return true;
  }
  const bool several = run.operations.size() > 1 || run.operations[0]->request.tensors.size() > 1;
  run.program = std::make_unique<Program>(gpu ? gpu_->lane(*route.transport) : host_, ranks,
                                          position, tag, several ? settings_.fusion_bytes : 0);
  for (const OperationPtr& operation : run.operations) {
    add_to_program(*run.program, *operation, ranks, run.bytes);
  }
  return true;
}

// NCCL can stay in progress until a peer makes the same call. Meanwhile the engine must answer
// pings, and give up if that peer fails, so the calls are made on another thread.
bool Runner::queue_on_nccl(Run& run) {
  const bool is_new = !queueing_.valid();
  if (is_new) {
    queueing_ = run.route.nccl->queue([&program = *run.program] { program.advance(); });
  }
  if (!is_ready(queueing_, is_new ? kQueueingTime : kQueueingTime.zero())) {
    gpu_->check();
    return false;
  }
  queueing_.get();
  nccl_traffic_ = gpu_->nccl_traffic();
  return true;
}

bool Runner::has_ended(Run& run, bool& moved) {
  if (!run.program) return true;
  if (!run.route.over_nccl) {
    moved = run.program->advance() || moved;
  } else if (!run.fence) {
    if (!queue_on_nccl(run)) return false;
    moved = true;
  }
  if (!run.program->finished()) return false;
  if (Gpu* gpu = run.operations.front()->gpu) {
    if (!run.fence) run.fence = std::make_unique<Fence>(*gpu, gpu_->stream().handle);
    const bool reached = run.fence->done();
    // After the fence, since a failing NCCL may end its kernels early.
    gpu_->check();
    if (!reached) return false;
    if (run.route.nccl) run.route.nccl->has_progressed();  // Frees the events of its slices.
  }
  stats_.phases += run.program->phases_used;
  stats_.tally_seconds += run.program->work_seconds;
  stats_.exchange_seconds -= run.program->work_seconds;
  return true;
}

bool Runner::advance() {
  bool moved = false;
  for (; !packing_.empty() && packing_.front().fence->done(); packing_.pop_front()) {
    Packing& packing = packing_.front();
    packed(std::move(packing.operation), reinterpret_cast<int32_t*>(packing.flags.get()));
    moved = true;
  }
  int running = 0;
  size_t running_bytes = 0;
  bool only_nccl = true;
  for (auto run = runs_.begin(); run != runs_.end();) {
    if (!run->program && !(has_room(running, running_bytes) && start(*run, only_nccl))) break;
    if (!has_ended(*run, moved)) {
      ++running;
      running_bytes += run->bytes;
      only_nccl = only_nccl && run->route.over_nccl && run->fence;
      ++run;
      continue;
    }
    finished.insert(finished.end(), run->operations.begin(), run->operations.end());
    finished.insert(finished.end(), run->ballots.begin(), run->ballots.end());
    run = runs_.erase(run);
    if (runs_.empty()) stats_.exchange_seconds += seconds_since(busy_since_);
    moved = true;
  }
  limit_wait_for_nccl();
  // Freeing pinned memory waits for the device, and so for any peer that a kernel is waiting for.
  if (gpu_ && moved && idle()) gpu_->pinned().trim();
  return moved;
}

// NCCL's own links can be down, with no error, while every engine answers over MPI.
void Runner::limit_wait_for_nccl() {
  if (runs_.empty() || !runs_.front().route.over_nccl) return;
  Run& run = runs_.front();
  // Twice, so that a frozen rank is found first, and named.
  const double limit = 2 * settings_.timeout_seconds;
  // Asking the device takes a call, which the usual short wait can do without.
  if (run.nccl_wait.seconds() < limit / 10) return;
  if (run.route.nccl && run.route.nccl->has_progressed()) run.nccl_wait = {};
  if (run.nccl_wait.seconds() < limit) return;
  throw std::runtime_error(
      std::string(run.program ? "NCCL has made no progress with " : "NCCL has not connected for ") +
      label(run.operations.front()->request) + " among " + rank_list(run.ranks.list()) + " in " +
      number_text(limit) +
      " s (twice HOROSIGN_TIMEOUT_SECONDS); NCCL_DEBUG=INFO shows its links, NCCL_SOCKET_IFNAME "
      "chooses them, and HOROSIGN_GPU_TRANSPORT=mpi does without NCCL");
}

// A peer that is still busy with an earlier launch has its own deadline for that.
void Runner::note_peer(int rank, uint64_t its_oldest_launch) {
  if (its_oldest_launch == 0 || its_oldest_launch >= oldest_launch()) return;
  if (runs_.front().ranks.has(rank)) runs_.front().nccl_wait = {};
}

void Runner::abort() {
  if (gpu_) gpu_->abort();
}

bool Runner::stopped() {
  if (!gpu_) return true;
  if (!gpu_->aborted() || (queueing_.valid() && !is_ready(queueing_))) return false;
  try {
    const GpuStream& stream = gpu_->stream();
    if (!drained_) drained_ = std::make_unique<Fence>(stream.gpu, stream.handle);
    return drained_->done();
  } catch (const std::exception&) {
    return true;  // A device that has failed runs nothing more.
  }
}

void Runner::list_peers(Clock::time_point time, std::set<int>& peers) const {
  for (const Run& run : runs_) {
    if (run.operations.front()->matched_at > time) return;
    for (const int rank : run.ranks.list()) peers.insert(rank);
  }
}

Stats Runner::stats() const {
  Stats stats = stats_;
  if (!runs_.empty()) stats.exchange_seconds += seconds_since(busy_since_);
  stats.bytes_sent = host_.transport.traffic.bytes_sent + nccl_traffic_.bytes_sent;
  stats.bytes_received = host_.transport.traffic.bytes_received + nccl_traffic_.bytes_received;
  for (const Pool::Usage& usage : {pool_->usage(), gpu_ ? gpu_->usage() : Pool::Usage{}}) {
    stats.buffer_bytes += usage.bytes;
    stats.buffer_allocations += usage.allocations;
  }
  return stats;
}

}  // namespace horosign

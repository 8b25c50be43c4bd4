// Carries out this rank's launches in the sequencer's order, several at a time.
#pragma once

#include <deque>
#include <list>
#include <set>

#include "engine/gpu_lanes.h"
#include "engine/operation.h"

namespace horosign {

// A rank's running totals.
struct Stats {
  uint64_t bytes_sent = 0, bytes_received = 0;  // Control messages included.
  uint64_t control_bytes_sent = 0, control_messages_sent = 0;
  uint64_t phases = 0;  // CommStats calls them rounds.
  uint64_t buffer_bytes = 0, buffer_allocations = 0;
  double pack_seconds = 0, exchange_seconds = 0, tally_seconds = 0, wait_seconds = 0;
};

class Runner {
 public:
  Runner(Transport& host, const Kernels& kernels, const Settings& settings, NcclFinder find_nccl);
  ~Runner();

  // Does what must precede an operation's request, and then puts it in `prepared`.
  void prepare(OperationPtr operation);
  // Runs matched operations, and then puts them in `finished`. `ballots` only ride along.
  void launch(Launch launch, std::vector<OperationPtr> operations,
              std::vector<OperationPtr> ballots);
  // Returns whether anything moved.
  bool advance();
  // Stops the GPU's transfers. The memory of unfinished launches is kept, as MPI may yet write it.
  void abort();
  // After `abort`: whether NCCL has let go, and the GPU will touch no operation's memory again.
  bool stopped();

  bool preparing() const { return !packing_.empty(); }
  bool idle() const { return packing_.empty() && runs_.empty(); }
  // Adds the ranks of every launch that was matched before `time`.
  void list_peers(Clock::time_point time, std::set<int>& peers) const;
  uint64_t oldest_launch() const { return runs_.empty() ? 0 : runs_.front().number; }
  // Takes note of another rank's `oldest_launch`.
  void note_peer(int rank, uint64_t its_oldest_launch);
  Stats stats() const;

  std::vector<OperationPtr> prepared, finished;

 private:
  // A majority vote that a GPU is packing.
  struct Packing {
    OperationPtr operation;
    Buffer flags, device_flags;
    std::unique_ptr<Fence> fence;
  };

  struct Run {
    uint64_t number;
    RankSet ranks;
    std::vector<OperationPtr> operations, ballots;
    size_t bytes = 0;
    bool nccl_is_taken = false;
    GpuLanes::Route route;
    PollTimer nccl_wait;  // How long NCCL has moved nothing while this was the oldest run.
    std::unique_ptr<Program> program;
    std::unique_ptr<Fence> fence;
  };

  GpuLanes& gpu_lanes(Gpu& gpu);
  void packed(OperationPtr operation, const int32_t* flags);
  // Returns whether the run has started, or has been refused and so has no program.
  bool start(Run& run, bool only_nccl_before);
  bool queue_on_nccl(Run& run);
  bool has_ended(Run& run, bool& moved);
  void limit_wait_for_nccl();

  const Settings& settings_;
  NcclFinder find_nccl_;
  std::shared_ptr<Pool> pool_ = Pool::on_host();
  Lane host_;
  std::unique_ptr<GpuLanes> gpu_;
  std::deque<Packing> packing_;
  std::list<Run> runs_;  // In order: those that have started, then the rest.
  Clock::time_point busy_since_;
  Stats stats_;
  Traffic nccl_traffic_;
  std::unique_ptr<Fence> drained_;

  // While `queueing_` is valid, a communicator's thread owns one run's program and NCCL's counts of
  // traffic.
  std::future<void> queueing_;
};

}  // namespace horosign

// The background thread that drives a Member, and the calls by which other threads use it.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "engine/member.h"

namespace horosign {

// Any thread may call. A thread that waits drives the member itself meanwhile, one at a time:
// handing a small operation to another thread and back takes longer than the operation does.
class Engine {
 public:
  // Called now and then during a wait, with no lock held. It may throw to end the wait.
  using Interrupt = std::function<void()>;

  Engine(Settings settings, std::unique_ptr<Transport> transport, const Kernels& kernels,
         NcclFinder find_nccl);
  Engine(const Engine&) = delete;
  // Stops the thread without a word to the peers.
  ~Engine();

  // Gives the operation its id. A caller that will wait for it at once need not `wake` the thread.
  void submit(const OperationPtr& operation, bool wake);
  void wait(const Operation& operation, const Interrupt& interrupt);
  // A caller that polls for several operations is as blocked as one in `wait`, and says so before
  // and after, so that a deadlock is found. It holds `operation` in between.
  void note_polling(const Operation& operation, bool begins);
  // The ids of the operations that have become done since the last call.
  std::vector<uint64_t> take_done();

  // Tells the others that this rank submits no more. The engine serves on until all have left.
  void leave();
  // Leaves and waits until all have, or until a fault. Afterwards the transport is not used again.
  void close(const Interrupt& interrupt);
  // The fault that has ended this engine, if any.
  std::optional<Abort> fault() const;

  void trace(const std::optional<std::string>& path);
  // Adds to the trace a span of the caller's own work, which has just ended.
  void record(std::string name, std::string phase, double seconds);
  Stats stats();

 private:
  using Lock = std::unique_lock<std::mutex>;

  void run();
  // Runs one cycle, and returns how long to pause before the next.
  Clock::duration drive();
  void drive_until(const std::function<bool()>& over, const Interrupt& interrupt);

  const Settings settings_;

  std::mutex driver_;  // Guards the next five. Taken before `mutex_`.
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Member> member_;
  Member::Pace pace_ = Member::Pace::Idle;
  Clock::time_point last_moved_ = Clock::now();
  bool last_cycle_was_long_ = false;

  mutable std::mutex mutex_;  // Guards the rest.
  std::condition_variable thread_wakes_, waiters_wake_;
  Member::Orders orders_;
  uint64_t last_id_ = 0;
  std::vector<uint64_t> done_;
  std::multimap<Clock::time_point, const Operation*>
      blocked_;  // What threads wait for, since when.
  double wait_seconds_ = 0;
  int waiters_ = 0;
  bool woken_ = false, idle_ = true, closed_ = false, stopping_ = false;
  std::optional<Abort> fault_;

  std::thread thread_;
};

}  // namespace horosign

#include "engine/engine.h"

#include <time.h>

#include <algorithm>

namespace horosign {
namespace {

using namespace std::chrono_literals;
using Pace = Member::Pace;

// MPI cannot wake a sleeping thread, so the engine polls: the less often, the longer nothing has
// moved. That keeps the delay which it adds to a small share of the time already waited.
constexpr int kPauseDivisor = 16;
constexpr Clock::duration kShortestPause = 30us;
// The engine's own thread runs beside training, and each time it wakes it may take that one's core.
constexpr Clock::duration kShortestOwnPause = 250us;
constexpr Clock::duration kIdlePause = 25ms;
// A waiter has nothing better to do, so at first it does not sleep at all.
constexpr Clock::duration kSpin = 300us;
constexpr Clock::duration kInterruptInterval = 50ms;
// MPI does not say when a message is partly through. A poll that works this long has moved bytes.
constexpr Clock::duration kLongCycle = 20us;

Clock::duration pause_for(Pace pace, Clock::duration still) {
  if (pace == Pace::Moved) return 0s;
  if (pace == Pace::Idle) return kIdlePause;
  const Clock::duration longest = still < 1s ? (pace == Pace::Serving ? 2ms : 1ms) : 10ms;
  return std::clamp(still / kPauseDivisor, kShortestPause, longest);
}

Clock::duration thread_cpu_time() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

template <typename Action>
class AtExit {
 public:
  explicit AtExit(Action action) : action_(action) {}
  AtExit(const AtExit&) = delete;
  ~AtExit() { action_(); }

 private:
  Action action_;
};

}  // namespace

Engine::Engine(Settings settings, std::unique_ptr<Transport> transport, const Kernels& kernels,
               NcclFinder find_nccl)
    : settings_(std::move(settings)),
      transport_(std::move(transport)),
      member_(std::make_unique<Member>(settings_, *transport_, kernels, std::move(find_nccl))),
      thread_([this] { run(); }) {}

Engine::~Engine() {
  {
    const Lock lock(mutex_);
    stopping_ = woken_ = true;
  }
  thread_wakes_.notify_one();
  thread_.join();
}

void Engine::submit(const OperationPtr& operation, bool wake) {
  operation->submitted_at = Clock::now();
  {
    const Lock lock(mutex_);
    if (orders_.leave) throw std::logic_error("an operation was submitted after shutdown()");
    operation->request.id = ++last_id_;
    orders_.operations.push_back(operation);
    woken_ = woken_ || wake;
  }
  if (wake) {
    thread_wakes_.notify_one();
    waiters_wake_.notify_one();
  }
}

void Engine::run() {
  Lock lock(mutex_);
  while (!stopping_) {
    woken_ = false;
    lock.unlock();
    const Clock::duration pause = drive();
    lock.lock();
    // An engine that has ended may be kept for its buffers, and has no peer left to answer.
    if (fault_ || closed_) thread_wakes_.wait(lock, [this] { return woken_; });
    // Even beside a waiter it looks in now and then, for that one may be held up by a signal
    // handler or by the GIL, and the peers must still get their answers.
    if (waiters_ > 0 || pause > 0s) {
      thread_wakes_.wait_for(lock, waiters_ > 0 ? kIdlePause : std::max(pause, kShortestOwnPause),
                             [this] { return woken_; });
    }
  }
}

Clock::duration Engine::drive() {
  const Lock driving(driver_);
  Member::Orders orders;
  {
    const Lock lock(mutex_);
    orders.operations.swap(orders_.operations);
    orders.spans.swap(orders_.spans);
    orders.leave = orders_.leave;
    for (const auto& [since, operation] : blocked_) {
      if (operation->matched) continue;
      orders.blocked_seconds = seconds_since(since);
      break;
    }
  }
  const bool transferring = pace_ == Pace::Transferring;
  const Clock::duration cpu_before = transferring ? thread_cpu_time() : 0s;
  std::vector<OperationPtr> ended;
  pace_ = member_->cycle(std::move(orders), ended);
  // Before failed operations are handed back, since their owners may then restore the tensors.
  if (member_->closed()) transport_->close();
  // The first poll after a sleep may be long only because the caches are cold.
  const bool is_long = transferring && thread_cpu_time() - cpu_before > kLongCycle;
  const Clock::time_point now = Clock::now();
  if (pace_ == Pace::Moved || (is_long && last_cycle_was_long_)) last_moved_ = now;
  last_cycle_was_long_ = is_long;
  {
    const Lock lock(mutex_);
    for (const OperationPtr& operation : ended) {
      done_.push_back(operation->request.id);
      operation->done = true;
    }
    idle_ = member_->idle();
    closed_ = member_->closed();
    if (closed_ && !fault_) fault_ = member_->fault();
  }
  if (!ended.empty()) waiters_wake_.notify_all();
  return is_long ? 0s : pause_for(pace_, now - last_moved_);
}

void Engine::drive_until(const std::function<bool()>& over, const Interrupt& interrupt) {
  Lock lock(mutex_);
  ++waiters_;
  const AtExit hand_back([&] {
    if (!lock) lock.lock();
    if (--waiters_ > 0 || (idle_ && orders_.operations.empty())) return;
    woken_ = true;
    thread_wakes_.notify_one();
  });
  Clock::time_point moved = Clock::now(), interrupted = moved;
  while (!over()) {
    lock.unlock();
    const Clock::duration pause = drive();
    const Clock::time_point now = Clock::now();
    if (pause == 0s) moved = now;
    if (now - interrupted > kInterruptInterval) {
      interrupted = now;
      interrupt();
    }
    const bool spins = now - moved < kSpin;
    if (spins && pause > 0s) std::this_thread::yield();
    lock.lock();
    if (!spins && !over() && orders_.operations.empty()) waiters_wake_.wait_for(lock, pause);
  }
}

void Engine::wait(const Operation& operation, const Interrupt& interrupt) {
  if (operation.done) return;
  const Clock::time_point began = Clock::now();
  Lock lock(mutex_);
  const auto entry = blocked_.emplace(began, &operation);
  lock.unlock();
  const AtExit unblock([&] {
    lock.lock();
    blocked_.erase(entry);
    if (operation.done && operation.matched_at > began) {
      wait_seconds_ += seconds_since(began, operation.matched_at);
    }
  });
  drive_until([&] { return operation.done.load(); }, interrupt);
}

void Engine::note_polling(const Operation& operation, bool begins) {
  const Lock lock(mutex_);
  const auto is_it = [&](const auto& entry) { return entry.second == &operation; };
  if (begins) {
    blocked_.emplace(Clock::now(), &operation);
  } else {
    blocked_.erase(std::find_if(blocked_.begin(), blocked_.end(), is_it));
  }
}

std::vector<uint64_t> Engine::take_done() {
  const Lock lock(mutex_);
  return std::exchange(done_, {});
}

void Engine::leave() {
  {
    const Lock lock(mutex_);
    orders_.leave = woken_ = true;
  }
  thread_wakes_.notify_one();
}

void Engine::close(const Interrupt& interrupt) {
  leave();
  drive_until([this] { return closed_; }, interrupt);
}

std::optional<Abort> Engine::fault() const {
  const Lock lock(mutex_);
  return fault_;
}

void Engine::trace(const std::optional<std::string>& path) {
  drive();  // Sends off what has been recorded so far.
  const Lock driving(driver_);
  member_->trace(path);
}

void Engine::record(std::string name, std::string phase, double seconds) {
  const auto length_us = static_cast<int64_t>(seconds * 1e6);
  // The member's clock never changes, so it can be read without the driver's lock.
  const int64_t start_us = member_->microseconds(Clock::now()) - length_us;
  const Lock lock(mutex_);
  orders_.spans.push_back({std::move(name), std::move(phase), start_us, length_us});
}

Stats Engine::stats() {
  const Lock driving(driver_);
  Stats stats = member_->stats();
  const Lock lock(mutex_);
  stats.wait_seconds = wait_seconds_;
  return stats;
}

}  // namespace horosign

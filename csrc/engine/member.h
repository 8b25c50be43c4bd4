// One rank's part in the protocol, as a state machine that knows nothing of threads.
#pragma once

#include <optional>

#include "engine/runner.h"
#include "engine/sequencer.h"
#include "engine/timeline.h"
#include "engine/watchdog.h"
#include "transport/mailbox.h"

namespace horosign {

class Member {
 public:
  // What the process has asked for since the last cycle.
  struct Orders {
    std::vector<OperationPtr> operations;
    std::vector<Span> spans;
    bool leave = false;
    double blocked_seconds = 0;
  };

  // How soon the next cycle is of use, soonest first.
  enum class Pace { Moved, Transferring, Waiting, Serving, Idle };

  Member(const Settings& settings, Transport& transport, const Kernels& kernels,
         NcclFinder find_nccl);

  // Does all that can be done without waiting. Operations that have ended go into `ended`, without
  // `done` being set. It does not throw: a fault ends every operation, now and later.
  Pace cycle(Orders orders, std::vector<OperationPtr>& ended);

  // Makes this rank record spans, and rank 0 write everyone's to `path`. No path stops both.
  void trace(const std::optional<std::string>& path);
  int64_t microseconds(Clock::time_point time) const;

  // Whether this rank has nothing open and nothing left to send.
  bool idle() const { return open_.empty() && flushed_ && stage_ == Stage::Open; }
  // Whether it has let go of MPI, NCCL and the GPU, after all have left or after a fault.
  bool closed() const { return closed_; }
  const std::optional<Abort>& fault() const { return fault_; }
  Stats stats() const;

 private:
  bool work(Orders& orders);
  void send(int to, Control message) { mailbox_.send(to, encode(std::move(message))); }
  bool read_mail();
  void on(int from, Submit& message);
  void on(int from, Decide& message);
  void on(int from, Ping& message);
  void on(int from, Pong& message);
  void on(int from, Abort& message);
  void on(int from, Trace& message);
  void on(int from, Farewell& message);
  void on(int from, Notice& message);
  OperationPtr match(uint64_t id);
  void end(OperationPtr operation);
  void enter(Stage stage);
  void take_leave(bool ordered);
  void keep_watch();
  void report_stall(const std::string& text, const std::vector<Wait>& waits);
  void fail(Failure failure, const std::string& error);
  void stop();
  bool has_stopped();

  const Settings& settings_;
  const Clock::time_point started_ = Clock::now();
  Mailbox mailbox_;
  Runner runner_;
  Watchdog watchdog_;
  std::optional<Sequencer> sequencer_;  // On rank 0.
  std::optional<Timeline> timeline_;    // On rank 0.

  std::map<uint64_t, OperationPtr> open_;  // All that have not ended, by id.
  std::vector<OperationPtr> ended_;
  bool tracing_ = false;
  std::vector<Span> spans_;
  double blocked_seconds_ = 0;

  Stage stage_ = Stage::Open;
  Clock::time_point stage_since_;
  int64_t ticks_in_stage_ = 0;
  std::set<int> drained_;  // On rank 0.
  bool flushed_ = true, closed_ = false;
  std::optional<Abort> fault_;
  std::optional<PollTimer> stopping_;
};

}  // namespace horosign

#include "engine/member.h"

#include <algorithm>

#include "engine/words.h"

namespace horosign {
namespace {

// How long an engine that stops waits for its last letters to leave, and for its GPU.
constexpr double kLastLettersSeconds = 0.5, kStopSeconds = 5;

}  // namespace

Member::Member(const Settings& settings, Transport& transport, const Kernels& kernels,
               NcclFinder find_nccl)
    : settings_(settings),
      mailbox_(transport, settings.rank, settings.size()),
      runner_(transport, kernels, settings, std::move(find_nccl)),
      watchdog_(settings) {
  if (settings.rank == settings.sequencer()) sequencer_.emplace(settings);
}

Member::Pace Member::cycle(Orders orders, std::vector<OperationPtr>& ended) {
  for (const OperationPtr& operation : orders.operations) open_[operation->request.id] = operation;
  Pace pace = Pace::Idle;
  try {
    if (stopping_) {
      // It takes no more work. Once it is closed MPI may be finalized, and is left alone.
    } else if (work(orders)) {
      pace = Pace::Moved;
    } else if (!flushed_ || !runner_.idle()) {
      pace = Pace::Transferring;
    } else if (stage_ == Stage::Closed) {
      mailbox_.close();
      stop();
    } else if (!open_.empty() || stage_ != Stage::Open) {
      pace = Pace::Waiting;
    } else if (sequencer_ && sequencer_->serves_others()) {
      pace = Pace::Serving;
    }
  } catch (const Fatal& fatal) {
    fail(fatal.failure, fatal.what());
  } catch (const LinkError& error) {
    fail(Failure::RankDied,
         (error.peer == kAnyPeer ? "a rank" : rank_on_host(settings_, error.peer)) +
             " is lost: " + error.what());
  } catch (const std::exception& error) {
    fail(Failure::Other,
         "the engine of " + rank_on_host(settings_, settings_.rank) + " failed: " + error.what());
  }
  if (stopping_ && !closed_) {
    closed_ = has_stopped();
    if (!closed_) pace = Pace::Waiting;
  }
  // Not before, or work still queued on the GPU could overwrite a tensor that its owner restores.
  while (closed_ && fault_ && !open_.empty()) {
    const OperationPtr operation = open_.begin()->second;
    operation->outcome.details = FailedOutcome{fault_->failure, fault_->error};
    ended_.push_back(operation);
    open_.erase(open_.begin());
  }
  ended.swap(ended_);
  return pace;
}

bool Member::work(Orders& orders) {
  blocked_seconds_ = orders.blocked_seconds;
  bool moved = !orders.operations.empty();
  for (OperationPtr& operation : orders.operations) runner_.prepare(std::move(operation));
  if (!runner_.prepared.empty()) {
    Submit submit;
    for (const OperationPtr& operation : std::exchange(runner_.prepared, {})) {
      submit.requests.push_back(operation->request);
    }
    send(settings_.sequencer(), std::move(submit));
  }
  take_leave(orders.leave);

  moved = read_mail() || moved;
  if (sequencer_ && moved) {
    for (auto& [rank, decide] : sequencer_->take_decisions()) send(rank, std::move(decide));
    if (stage_ == Stage::Left && sequencer_->all_left()) {
      for (const int rank : settings_.ranks()) send(rank, Farewell{Stage::Closing});
      enter(Stage::Closing);
    }
  }
  moved = runner_.advance() || moved;
  for (OperationPtr& operation : std::exchange(runner_.finished, {})) end(std::move(operation));

  if (tracing_ && stage_ < Stage::Drained) {
    spans_.insert(spans_.end(), orders.spans.begin(), orders.spans.end());
    if (!spans_.empty() && sequencer_) {
      Trace own{std::exchange(spans_, {})};
      on(settings_.rank, own);
    }
    if (!spans_.empty()) send(settings_.sequencer(), Trace{std::exchange(spans_, {})});
  }
  if (watchdog_.tick(Clock::now())) keep_watch();
  flushed_ = mailbox_.flushed();
  return moved;
}

bool Member::read_mail() {
  bool moved = false;
  while (stage_ != Stage::Closed) {
    const std::optional<Mailbox::Letter> letter = mailbox_.receive();
    if (!letter) break;
    watchdog_.heard(letter->from);
    Control message = decode(letter->text);
    std::visit([&](auto& content) { on(letter->from, content); }, message);
    // Pings are no reason to hurry.
    moved =
        moved || !(std::holds_alternative<Ping>(message) || std::holds_alternative<Pong>(message));
  }
  return moved;
}

void Member::on(int from, Submit& message) {
  for (Request& request : message.requests) sequencer_.value().submit(from, std::move(request));
}

OperationPtr Member::match(uint64_t id) {
  const OperationPtr& operation = open_.at(id);
  operation->matched_at = Clock::now();
  operation->matched = true;
  return operation;
}

void Member::on(int, Decide& message) {
  for (Launch& launch : message.launches) {
    std::vector<OperationPtr> operations, ballots;
    for (Outcome& outcome : launch.outcomes) {
      Operation& operation = *operations.emplace_back(match(outcome.id));
      const auto* verdict = std::get_if<VerdictOutcome>(&outcome.details);
      if (verdict && verdict->ballot_id) {
        operation.bits.ballot = ballots.emplace_back(match(verdict->ballot_id))->bits.ballot;
      }
      operation.outcome = std::move(outcome);
    }
    if (launch.number == 0) {
      for (OperationPtr& operation : operations) end(std::move(operation));
    } else {
      runner_.launch(std::move(launch), std::move(operations), std::move(ballots));
    }
  }
}

void Member::on(int from, Ping&) { send(from, Pong{blocked_seconds_, runner_.oldest_launch()}); }

void Member::on(int from, Pong& message) {
  watchdog_.answered(from, message);
  runner_.note_peer(from, message.oldest_launch);
}

void Member::on(int, Abort& message) {
  fault_ = message;
  throw Fatal(message.failure, message.error);
}

void Member::on(int from, Trace& message) {
  if (timeline_ && !timeline_->add(from, message.spans)) {
    warn(settings_,
         "the timeline's file can no longer be written, so the timeline ends here; check whether "
         "its disk is full");
    timeline_.reset();
  }
}

void Member::on(int from, Farewell& message) {
  if (message.stage == Stage::Left) {
    sequencer_.value().leave(from);
  } else if (message.stage != Stage::Drained) {
    enter(std::max(stage_, message.stage));
  } else if (drained_.insert(from); drained_.size() == settings_.population()) {
    for (const int rank : settings_.ranks()) send(rank, Farewell{Stage::Closed});
  }
}

void Member::on(int, Notice& message) { warn(settings_, message.text); }

void Member::end(OperationPtr operation) {
  open_.erase(operation->request.id);
  operation->packed.reset();
  if (tracing_) {
    const std::string name = label(operation->request);
    const int64_t submitted = microseconds(operation->submitted_at);
    const int64_t matched = microseconds(operation->matched_at);
    if (!operation->request.is<VerdictRequest>()) {
      spans_.push_back({name, "wait", submitted, matched - submitted});
    }
    if (!operation->request.is<BarrierRequest>()) {
      spans_.push_back({name, "exchange", matched, microseconds(Clock::now()) - matched});
    }
  }
  ended_.push_back(std::move(operation));
}

void Member::enter(Stage stage) {
  stage_ = stage;
  stage_since_ = Clock::now();
  ticks_in_stage_ = 0;
}

void Member::take_leave(bool ordered) {
  if (stage_ == Stage::Open && ordered && !runner_.preparing()) {
    enter(Stage::Left);
  } else if (stage_ == Stage::Closing && runner_.idle() && !watchdog_.expects_answers()) {
    enter(Stage::Drained);
  } else {
    return;
  }
  send(settings_.sequencer(), Farewell{stage_});
}

void Member::keep_watch() {
  std::set<int> awaited;
  if (stage_ < Stage::Closing) {
    const bool leaving = stage_ == Stage::Left && watchdog_.is_old(stage_since_);
    const bool unmatched = std::any_of(open_.begin(), open_.end(), [&](const auto& entry) {
      const Operation& operation = *entry.second;
      return !operation.matched && !operation.request.quiet &&
             watchdog_.is_old(operation.submitted_at);
    });
    if (leaving || unmatched || blocked_seconds_ > watchdog_.tick_seconds())
      awaited.insert(settings_.sequencer());
    runner_.list_peers(watchdog_.old_before(), awaited);
    if (sequencer_) {
      const std::vector<Wait> waits = sequencer_->waits();
      if (const std::string text = watchdog_.review(waits); !text.empty())
        report_stall(text, waits);
      for (const Wait& wait : waits) {
        if (watchdog_.is_old(wait.since)) awaited.insert(wait.missing.begin(), wait.missing.end());
      }
      for (const int rank : leaving ? settings_.ranks() : std::vector<int>()) awaited.insert(rank);
    }
  } else if (++ticks_in_stage_ * watchdog_.tick_seconds() > settings_.timeout_seconds) {
    // In ticks, like the watchdog's silences, so that a suspended job blames nobody.
    throw Fatal(Failure::RankLost, "a rank stopped answering while the job was shutting down");
  }
  for (const int rank : watchdog_.watch(awaited)) send(rank, Ping{});
}

// mpirun shows all ranks' output in one place, but torchrun has a console on each host.
void Member::report_stall(const std::string& text, const std::vector<Wait>& waits) {
  warn(settings_, text);
  if (!settings_.is_over_zeromq()) return;
  std::set<std::string> told{settings_.hosts[settings_.rank]};
  for (const Wait& wait : waits) {
    for (const int rank : wait.waiting) {
      if (told.insert(settings_.hosts[rank]).second) send(rank, Notice{text});
    }
  }
}

void Member::fail(Failure failure, const std::string& error) {
  const bool told_by_another = fault_.has_value();
  fault_ = Abort{failure, error};
  for (const int rank : settings_.ranks()) {
    try {
      if (!told_by_another && rank != settings_.rank) send(rank, *fault_);
    } catch (const std::exception&) {
      // That rank is out of reach, and finds out by its own timeout if it lives.
    }
  }
  stop();
}

void Member::stop() {
  stopping_.emplace();
  runner_.abort();
}

bool Member::has_stopped() {
  const double waited = stopping_->seconds();
  try {
    // MPI opens a connection, and so sends an Abort to a new peer, only while it is being called.
    if (waited < kLastLettersSeconds && !mailbox_.sent()) return false;
  } catch (const std::exception&) {
    return false;  // That letter is lost, and the next cycle looks at the rest.
  }
  if (runner_.stopped()) return true;
  if (waited <= kStopSeconds) return false;
  if (fault_) {
    warn(settings_, "NCCL or the GPU of " + rank_on_host(settings_, settings_.rank) +
                        " has not stopped in " + number_text(kStopSeconds) +
                        " s, and may yet write to the tensors of failed operations; unset "
                        "NCCL_COMM_BLOCKING if it is 1, and restart this process");
  }
  return true;
}

void Member::trace(const std::optional<std::string>& path) {
  timeline_.reset();
  if (path && sequencer_) timeline_.emplace(*path, settings_);
  tracing_ = path.has_value();
}

int64_t Member::microseconds(Clock::time_point time) const {
  return std::chrono::duration_cast<std::chrono::microseconds>(time - started_).count();
}

Stats Member::stats() const {
  Stats stats = runner_.stats();
  stats.control_bytes_sent = mailbox_.traffic.bytes_sent;
  stats.control_messages_sent = mailbox_.letters_sent;
  return stats;
}

}  // namespace horosign

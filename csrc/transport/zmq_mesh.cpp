#include "transport/zmq_mesh.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "transport/zmq_channel.h"

namespace horosign::zmq {
namespace {

// Shorter than the time for which Links fills the queues of libzmq.
constexpr std::chrono::milliseconds kKeeperPause{20};
constexpr std::chrono::milliseconds kWaiterPause{1}, kInterruptPause{50};
constexpr double kGoodbyeSeconds = 1.5;

std::vector<int> dead_among(const std::vector<Links::End>& ends) {
  std::vector<int> dead;
  for (const Links::End& end : ends) {
    if (end.is_death) dead.push_back(end.peer);
  }
  return dead;
}

}  // namespace

std::shared_ptr<Mesh> Mesh::listen(const std::string& library, const Endpoint& first, int last_port,
                                   const std::optional<Keys>& keys) {
  // A forked child has neither this thread nor libzmq's, and would wait for them for ever.
  return {new Mesh(library, first, last_port, keys), [](Mesh* mesh) {
            if (!mesh->is_in_child()) delete mesh;
          }};
}

Mesh::Mesh(const std::string& library, const Endpoint& first, int last_port,
           const std::optional<Keys>& keys)
    : process_(getpid()),
      encrypts_(keys),
      board_(std::make_unique<Switchboard>(library, first, last_port, keys)),
      port_(board_->links.port()),
      keeper_([this] { keep(); }) {}

Mesh::~Mesh() {
  {
    const Lock held(mutex_);
    is_dropped_ = true;
  }
  keeper_wakes_.notify_one();
  keeper_.join();
}

void Mesh::keep() {
  Lock held(mutex_);
  try {
    while (board_ && !is_dropped_) {
      board_->pump();
      keeper_wakes_.wait_for(held, kKeeperPause);
    }
  } catch (const std::exception& error) {
    failure_ = error.what();
  }
}

bool Mesh::is_in_child() const { return getpid() != process_; }

Mesh::Lock Mesh::lock() {
  if (is_in_child()) throw std::runtime_error("a forked child cannot use its parent's links");
  return Lock(mutex_);
}

Switchboard& Mesh::board() {
  if (!failure_.empty()) throw std::runtime_error(failure_);
  if (!board_) throw std::runtime_error("this rank has closed its links");
  return *board_;
}

Switchboard& Mesh::board_with(int rank) {
  if (rank >= 0 && rank < board().links.size()) return *board_;
  throw std::invalid_argument("the mesh has not been connected to a rank " + std::to_string(rank));
}

bool Mesh::pump_until(const std::function<bool()>& over, double seconds,
                      const Interrupt& interrupt) {
  const Time began = now();
  for (Time interrupted = began;; std::this_thread::sleep_for(kWaiterPause)) {
    {
      const Lock held = lock();
      board().pump();
      if (over()) return true;
    }
    const Time time = now();
    if (!(std::chrono::duration<double>(time - began).count() < seconds)) return false;
    if (time - interrupted < kInterruptPause) continue;
    interrupted = time;
    interrupt();
  }
}

void Mesh::connect(const std::string& job, int rank, const std::vector<Endpoint>& peers,
                   double timeout_seconds, const Interrupt& interrupt) {
  Lock held = lock();
  board().links.dial(job, rank, peers);
  held.unlock();
  pump_until([this] { return board_->links.is_settled(); }, timeout_seconds, interrupt);
  held.lock();
  const std::string trouble = board().links.trouble();
  held.unlock();
  if (trouble.empty()) return;
  close(trouble);
  throw LinkError(kAnyPeer, trouble);
}

std::string Mesh::address(int rank) {
  const Lock held = lock();
  return board_with(rank).links.address(rank);
}

void Mesh::send(int to, const std::string& topic, const std::string& value) {
  const Lock held = lock();
  board_with(to).send_value(to, topic, value);
}

std::optional<std::string> Mesh::receive(int from, const std::string& topic, double timeout_seconds,
                                         const Interrupt& interrupt) {
  std::optional<std::string> value;
  const auto has_come = [&] {
    value = board_with(from).take_value(from, topic);
    for (const Links::End& end : board_->links.ends()) {
      if (value || end.peer != from) continue;
      throw LinkError(from, "rank " + std::to_string(from) + " is lost: " + end.cause);
    }
    return value.has_value();
  };
  pump_until(has_come, timeout_seconds, interrupt);
  return value;
}

std::unique_ptr<Transport> Mesh::channel(uint64_t number, std::vector<int> ranks) {
  const Lock held = lock();
  for (const int rank : ranks) board_with(rank);
  const std::set<int> members(ranks.begin(), ranks.end());
  if (members.size() < ranks.size() || !members.count(board().links.rank())) {
    throw std::invalid_argument("a channel's ranks must differ, and include this one");
  }
  board_->open(number);
  return std::make_unique<Channel>(shared_from_this(), number, std::move(ranks));
}

void Mesh::revoke(uint64_t number, const std::string& reason) {
  const Lock held = lock();
  board_with(0).revoke(number, reason);
}

std::vector<int> Mesh::dead() {
  const Lock held = lock();
  return board_ ? dead_among(board_->links.ends()) : dead_;
}

bool Mesh::has_closed(int rank) {
  const Lock held = lock();
  const std::vector<Links::End>& ends = board_with(rank).links.ends();
  return std::any_of(ends.begin(), ends.end(),
                     [&](const Links::End& end) { return end.peer == rank && end.has_closed; });
}

void Mesh::close(const std::string& error) {
  if (is_in_child()) return;
  Lock held(mutex_);
  if (std::exchange(is_closing_, true)) return;
  if (failure_.empty()) {
    board_->links.say_goodbye(error);
    held.unlock();
    // Only a peer's answer shows that all has arrived. libzmq's linger leaves out the last message.
    pump_until([this] { return !board_->links.awaits_goodbyes(); }, kGoodbyeSeconds, [] {});
    held.lock();
  }
  dead_ = dead_among(board_->links.ends());
  board_.reset();
}

}  // namespace horosign::zmq

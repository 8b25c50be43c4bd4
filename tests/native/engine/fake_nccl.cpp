#include "fake_nccl.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "kernels/cpu/paths.h"

namespace horosign::testing::fake_nccl {
namespace {

using namespace nccl;
using Lock = std::lock_guard<std::recursive_mutex>;

constexpr auto kSystemError = static_cast<Result>(2), kInvalidUsage = static_cast<Result>(5);

struct Communicator {
  int id, rank;
  FakeGpu* gpu;
  bool blocking;
  std::set<int> connected;
  std::function<Result()> progress;  // What the last call has left to do, if anything.
  std::thread::id caller;            // The thread that is inside a call or a group, if any.
  int calls = 0;
  bool aborted = false;
  Result background = kSuccess;
};

struct Piece {
  void* memory;
  size_t bytes;
};

// One rank's part in what a call does between two.
struct Side {
  std::vector<Piece> sends, receives;
  std::shared_ptr<Communicator> caller;  // Null until it has made the call.
  bool running = false;
};

struct Pairing {
  std::string call;
  Side sides[2];
  std::optional<std::chrono::steady_clock::time_point> met_at;  // When both kernels first ran.
  bool done = false;
};

struct State {
  int ids = 0, generation = 0, blocked = 0, overlaps = 0;
  double bytes_per_second = INFINITY;
  size_t most_bytes_received = 0;
  std::map<const FakeGpu*, std::multiset<Stream>> kernels;  // The streams of unfinished ones.
  bool forced_to_block = false;
  std::map<int, std::vector<FakeGpu*>> cliques;
  std::map<Comm, std::shared_ptr<Communicator>> communicators;
  // For each two GPUs, the calls that only one of them has made so far, oldest first.
  std::map<std::pair<FakeGpu*, FakeGpu*>, std::deque<std::shared_ptr<Pairing>>> unanswered;
  std::map<std::string, int> calls;
  std::map<std::pair<const FakeGpu*, std::string>, int> failures;
  std::map<const FakeGpu*, Mishap> mishaps;
};

State& state = *new State;  // Guarded by the device mutex.

std::shared_ptr<Communicator> find(Comm comm) {
  const Lock lock(device_mutex());
  CHECK_THAT(state.communicators.count(comm), "The communicator has been freed.");
  return state.communicators[comm];
}

// A thread's stay in a call on a communicator.
class Inside {
 public:
  explicit Inside(Comm handle) : comm(find(handle)) {
    const Lock lock(device_mutex());
    CHECK_THAT(comm->caller == std::thread::id(), "Another thread is inside a call.");
    comm->caller = std::this_thread::get_id();
  }
  Inside(const Inside&) = delete;
  ~Inside() {
    const Lock lock(device_mutex());
    comm->caller = {};
  }

  const std::shared_ptr<Communicator> comm;
};

// What NCCL 2.20 keeps in a thread's own variables after it has returned ncclInProgress.
struct Unjoined {
  std::shared_ptr<Communicator> comm;

  void require_none_but(const Communicator* allowed) const {
    const Lock lock(device_mutex());
    CHECK_THAT(!comm || comm->aborted || comm.get() == allowed,
               "A thread has left a communicator that still points into its variables.");
  }
  ~Unjoined() { require_none_but(nullptr); }
};

thread_local Unjoined unjoined;

void require_ready(const Communicator& comm) {
  const Lock lock(device_mutex());
  CHECK_THAT(!comm.progress, "The communicator is still in progress.");
  unjoined.require_none_but(&comm);
}

struct OpenGroup {
  std::unique_ptr<Inside> inside;
  Stream stream = nullptr;
  std::map<int, Side> sides;  // By peer.
  bool failed = false;
};

thread_local std::optional<OpenGroup> open_group;

bool fails(const std::string& call, const FakeGpu* gpu = FakeGpu::current()) {
  const Lock lock(device_mutex());
  ++state.calls[call];
  for (auto& [where, skips] : state.failures) {
    if (where.second == call && (!gpu || where.first == gpu) && skips-- == 0) return true;
  }
  return false;
}

Result poll(Communicator& comm) {
  const Lock lock(device_mutex());
  if (comm.progress) {
    const Result result = comm.progress();
    if (result == kInProgress) return result;
    comm.progress = nullptr;
    if (result != kSuccess) comm.background = result;
  }
  return comm.background;
}

// Ends `call` as the communicator's mode has it. `rest` returns kInProgress until it is done.
Result leave_to_do(const std::shared_ptr<Communicator>& comm, const std::string& call,
                   bool needs_peers, std::function<Result()> rest) {
  std::unique_lock lock(device_mutex());
  const bool doomed = fails(call + " in progress");
  comm->progress = std::move(rest);
  if (doomed) comm->progress = [] { return kSystemError; };
  if (!comm->blocking) {
    // Between connected ranks NCCL 2.20 launches in the call, and recent ones in the background.
    if (!needs_peers && !doomed && ++comm->calls % 4 == 0) return poll(*comm);
    unjoined.comm = comm;
    return kInProgress;
  }
  const int generation = state.generation;
  Result result = kInProgress;
  ++state.blocked;
  lock.unlock();
  AWAIT((Lock(device_mutex()),
         state.generation != generation || (result = poll(*comm)) != kInProgress));
  lock.lock();
  --state.blocked;
  return result == kInProgress ? kSystemError : result;
}

void deliver(const std::vector<Piece>& sends, const std::vector<Piece>& receives) {
  CHECK(sends.size() == receives.size());
  for (size_t i = 0; i < sends.size(); ++i) {
    CHECK(sends[i].bytes == receives[i].bytes);
    std::memcpy(receives[i].memory, sends[i].memory, sends[i].bytes);
  }
}

// A pairing, and which of its sides is this rank's.
using Seat = std::pair<std::shared_ptr<Pairing>, int>;

Seat join(const std::shared_ptr<Communicator>& comm, int peer, const std::string& call, Side side) {
  FakeGpu* other = state.cliques[comm->id].at(peer);
  CHECK(other != comm->gpu);
  const int own = comm->gpu < other;
  auto& unanswered = state.unanswered[std::minmax(comm->gpu, other)];
  auto pairing = std::make_shared<Pairing>();
  pairing->call = call + " on communicator " + std::to_string(comm->id);
  if (unanswered.empty() || unanswered.front()->sides[own].caller) {
    unanswered.push_back(pairing);
  } else {
    CHECK_THAT(unanswered.front()->call == pairing->call,
               "One rank called " + unanswered.front()->call + ", another " + pairing->call);
    pairing = unanswered.front();
    unanswered.pop_front();
  }
  side.caller = comm;
  pairing->sides[own] = std::move(side);
  return {pairing, own};
}

bool has_carried(Pairing& pairing) {
  const auto now = std::chrono::steady_clock::now();
  if (!pairing.met_at) pairing.met_at = now;
  size_t bytes = 0;
  for (const Side& side : pairing.sides) {
    for (const Piece& piece : side.sends) bytes += piece.bytes;
  }
  return std::chrono::duration<double>(now - *pairing.met_at).count() >=
         bytes / state.bytes_per_second;
}

bool exchange(const std::vector<Seat>& seats) {
  bool all_done = true;
  for (const auto& [pairing, own] : seats) {
    Side &ours = pairing->sides[own], &theirs = pairing->sides[1 - own];
    ours.running = true;
    if (!pairing->done && theirs.running && !theirs.caller->aborted && has_carried(*pairing)) {
      deliver(ours.sends, theirs.receives);
      deliver(theirs.sends, ours.receives);
      pairing->done = true;
    }
    all_done = all_done && pairing->done;
  }
  return all_done;
}

// Queues one kernel, which exchanges `sides` with those peers and then does `last`.
Result launch(const std::shared_ptr<Communicator>& comm, Stream stream, const std::string& call,
              const std::string& arguments, const std::map<int, Side>& sides,
              std::function<void()> last) {
  CHECK_THAT(FakeGpu::current() == comm->gpu, "The thread is on another device.");
  std::vector<Seat> seats, first_contacts;
  std::unique_lock lock(device_mutex());
  size_t received = 0;
  for (const auto& [peer, side] : sides) {
    for (const Piece& piece : side.receives) received += piece.bytes;
    state.most_bytes_received = std::max(state.most_bytes_received, received);
    seats.push_back(join(comm, peer, call + "(" + arguments + ")", side));
    if (comm->connected.insert(peer).second) first_contacts.push_back(seats.back());
  }
  lock.unlock();
  return leave_to_do(comm, call, !first_contacts.empty(), [=] {
    for (const auto& [pairing, own] : first_contacts) {
      if (!pairing->sides[1 - own].caller) return kInProgress;
    }
    std::optional<Mishap> mishap;
    if (auto planned = state.mishaps.extract(comm->gpu)) mishap = planned.mapped();
    std::multiset<Stream>& unfinished = state.kernels[comm->gpu];
    state.overlaps += unfinished.size() > unfinished.count(stream);
    const auto kernel = [=] {
      if (comm->aborted) return true;
      if (mishap) {
        if (mishap != Mishap::SilentHang) comm->background = kSystemError;
        return mishap == Mishap::ErrorAndEnd;
      }
      return exchange(seats) && (last(), true);
    };
    comm->gpu->queue(stream, [kernel, &unfinished, own = unfinished.insert(stream)] {
      return kernel() && (unfinished.erase(own), true);
    });
    return kSuccess;
  });
}

int size_of(Comm handle) {
  const Lock lock(device_mutex());
  return static_cast<int>(state.cliques[find(handle)->id].size());
}

Result collective(Comm handle, Stream stream, const std::string& call, const std::string& arguments,
                  const std::function<Side(int peer)>& side_for, std::function<void()> last) {
  CHECK(!open_group);
  const Inside inside(handle);
  require_ready(*inside.comm);
  if (fails(call)) return kSystemError;
  std::map<int, Side> sides;
  for (int peer = 0; peer < size_of(handle); ++peer) {
    if (peer != inside.comm->rank) sides[peer] = side_for(peer);
  }
  return launch(inside.comm, stream, call, arguments, sides, std::move(last));
}

DType dtype_of(DataType type) {
  // In the order of nccl.h, which has two unsigned types that torch lacks.
  constexpr DType kTypes[] = {DType::Int8,    DType::UInt8,   DType::Int32,   DType::Bool,
                              DType::Int64,   DType::Bool,    DType::Float16, DType::Float32,
                              DType::Float64, DType::BFloat16};
  CHECK(kTypes[type] != DType::Bool);
  return kTypes[type];
}

Piece piece(const void* address, size_t count, DataType type) {
  return {memory_behind(const_cast<void*>(address)), count * element_bytes(dtype_of(type))};
}

Result post(bool sends, Piece piece, int peer, Comm comm, Stream stream) {
  CHECK_THAT(open_group, "Outside a group, a send and a receive wait for each other.");
  if (!open_group->inside) open_group->inside = std::make_unique<Inside>(comm);
  CHECK(open_group->inside->comm == find(comm));
  require_ready(*open_group->inside->comm);
  if (fails(sends ? "ncclSend" : "ncclRecv")) return open_group->failed = true, kSystemError;
  open_group->stream = stream;
  Side& side = open_group->sides[peer];
  (sends ? side.sends : side.receives).push_back(piece);
  return kSuccess;
}

Result init_rank(Comm* made, int size, UniqueId unique, int rank, Config* config) {
  FakeGpu* gpu = FakeGpu::current();
  CHECK_THAT(gpu, "The thread has chosen no device.");
  // An older version would have its `blocking` ignored.
  CHECK(config->size == sizeof(Config) && config->magic == 0xcafebeef && config->version >= 21400);
  unjoined.require_none_but(nullptr);
  std::unique_lock lock(device_mutex());
  if (fails("ncclCommInitRankConfig")) return *made = nullptr, kSystemError;
  const auto comm = std::make_shared<Communicator>();
  comm->id = std::atoi(unique.internal);
  comm->rank = rank;
  comm->gpu = gpu;
  comm->blocking = config->blocking != 0 || state.forced_to_block;
  CHECK(comm->id > 0 && comm->id <= state.ids);
  std::vector<FakeGpu*>& members = state.cliques[comm->id];
  members.resize(size);
  CHECK(!std::exchange(members.at(rank), gpu));
  state.communicators[*made = reinterpret_cast<Comm>(comm.get())] = comm;
  const Inside inside(*made);
  lock.unlock();
  return leave_to_do(comm, "ncclCommInitRankConfig", true, [&members] {
    return std::count(members.begin(), members.end(), nullptr) ? kInProgress : kSuccess;
  });
}

Result abort_communicator(Comm handle) {
  const Inside inside(handle);
  std::unique_lock lock(device_mutex());
  inside.comm->aborted = true;
  inside.comm->progress = nullptr;
  lock.unlock();
  inside.comm->gpu->synchronize();
  lock.lock();
  state.communicators.erase(handle);
  return kSuccess;
}

Result end_group() {
  const OpenGroup group = *std::exchange(open_group, std::nullopt);
  if (group.failed) return kInvalidUsage;
  if (fails("ncclGroupEnd")) return kSystemError;
  return launch(group.inside->comm, group.stream, "ncclGroupEnd", "", group.sides, [] {});
}

Result all_gather(const void* input, void* output, size_t count, DataType type, Comm comm,
                  Stream stream) {
  const Piece own = piece(input, count, type);
  const auto part = [=](int rank) {
    return Piece{static_cast<char*>(memory_behind(output)) + rank * own.bytes, own.bytes};
  };
  return collective(
      comm, stream, "ncclAllGather", std::to_string(own.bytes),
      [&](int peer) { return Side{{own}, {part(peer)}, {}}; },
      [=, rank = find(comm)->rank] { deliver({own}, {part(rank)}); });
}

Result broadcast_from(const void* input, void* output, size_t count, DataType type, int root,
                      Comm comm, Stream stream) {
  CHECK(input == output);
  const Piece data = piece(input, count, type);
  const auto side_for = [&](int peer) {
    Side side;
    if (find(comm)->rank == root) side.sends = {data};
    if (peer == root) side.receives = {data};
    return side;
  };
  return collective(comm, stream, "ncclBroadcast",
                    std::to_string(data.bytes) + " from " + std::to_string(root), side_for, [] {});
}

Result all_reduce(const void* input, void* output, size_t count, DataType type, RedOp op, Comm comm,
                  Stream stream) {
  const Piece own = piece(input, count, type);
  const int size = size_of(comm);
  const auto terms =
      std::make_shared<std::vector<std::vector<char>>>(size, std::vector<char>(own.bytes));
  const auto side_for = [&](int peer) {
    return Side{{own}, {{(*terms)[peer].data(), own.bytes}}, {}};
  };
  const std::string arguments =
      std::to_string(count) + ", " + std::to_string(type) + ", " + std::to_string(op);
  return collective(comm, stream, "ncclAllReduce", arguments, side_for,
                    [=, rank = find(comm)->rank] {
                      deliver({own}, {{(*terms)[rank].data(), own.bytes}});
                      const size_t width = element_bytes(dtype_of(type));
                      // Each part goes round the ring from another rank on, and is rounded at every
                      // stop.
                      for (int part = 0; part < size; ++part) {
                        const size_t first = count * part / size, last = count * (part + 1) / size;
                        const auto term = [&](int stop) {
                          return (*terms)[(part + stop) % size].data() + first * width;
                        };
                        for (int stop = 2; stop <= size; ++stop) {
                          const void* pair[] = {term(stop - 1), term(stop)};
                          cpu::portable_kernels().reduce(
                              {pair, 2, term(stop), static_cast<int64_t>(last - first),
                               dtype_of(type), op == kSum ? ReduceOp::Sum : ReduceOp::Product},
                              nullptr);
                        }
                        std::copy_n(term(size), (last - first) * width,
                                    static_cast<char*>(memory_behind(output)) + first * width);
                      }
                    });
}

}  // namespace

Api api() {
  Api api{};
  api.GetErrorString = [](Result) { return "unhandled system error"; };
  api.GetLastError = [](Comm) { return "as the test asked"; };
  api.GetUniqueId = [](UniqueId* unique) {
    const Lock lock(device_mutex());
    if (fails("ncclGetUniqueId")) return kSystemError;
    std::snprintf(unique->internal, sizeof unique->internal, "%d", ++state.ids);
    return kSuccess;
  };
  api.CommInitRankConfig = init_rank;
  api.CommGetAsyncError = [](Comm handle, Result* result) {
    const Inside inside(handle);
    if (fails("ncclCommGetAsyncError", inside.comm->gpu)) return kSystemError;
    *result = poll(*inside.comm);
    return kSuccess;
  };
  api.CommAbort = abort_communicator;
  api.GroupStart = [] {
    CHECK_THAT(!open_group, "An earlier group was left open.");
    return fails("ncclGroupStart") ? kSystemError : (open_group = OpenGroup{}, kSuccess);
  };
  api.GroupEnd = end_group;
  api.Send = [](const void* data, size_t count, DataType type, int peer, Comm comm, Stream stream) {
    return post(true, piece(data, count, type), peer, comm, stream);
  };
  api.Recv = [](void* data, size_t count, DataType type, int peer, Comm comm, Stream stream) {
    return post(false, piece(data, count, type), peer, comm, stream);
  };
  api.AllGather = all_gather;
  api.Broadcast = broadcast_from;
  api.AllReduce = all_reduce;
  return api;
}

void fail_call(const FakeGpu& gpu, const std::string& call, int skips) {
  const Lock lock(device_mutex());
  state.failures[{&gpu, call}] = skips;
}

void force_blocking() {
  const Lock lock(device_mutex());
  state.forced_to_block = true;
}

void fail_kernel(const FakeGpu& gpu, Mishap mishap) {
  const Lock lock(device_mutex());
  state.mishaps[&gpu] = mishap;
}

void limit_rate(double bytes_per_second) {
  const Lock lock(device_mutex());
  state.bytes_per_second = bytes_per_second;
}

int take_overlaps() {
  const Lock lock(device_mutex());
  return std::exchange(state.overlaps, 0);
}

size_t most_bytes_received() {
  const Lock lock(device_mutex());
  return state.most_bytes_received;
}

bool is_at_work(const FakeGpu& gpu) {
  const Lock lock(device_mutex());
  return !state.kernels[&gpu].empty();
}

int calls(const std::string& call) {
  const Lock lock(device_mutex());
  return state.calls[call];
}

int communicators() {
  const Lock lock(device_mutex());
  return static_cast<int>(state.communicators.size());
}

void reset() {
  AWAIT((Lock(device_mutex()), ++state.generation, state.blocked == 0));
  const Lock lock(device_mutex());
  state.forced_to_block = false;
  state.bytes_per_second = INFINITY;
  state.most_bytes_received = 0;
  state.unanswered.clear();
  state.calls.clear();
  state.failures.clear();
  state.mishaps.clear();
}

}  // namespace horosign::testing::fake_nccl

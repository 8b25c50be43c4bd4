#include "fake_nccl.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <set>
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
  std::vector<FakeGpu*> members;
  std::set<int> connected;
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

struct Meeting {
  std::string call;
  Side sides[2];
  bool done = false;
};

struct State {
  int ids = 0, generation = 0, initializing = 0;
  std::map<int, std::vector<FakeGpu*>> cliques;
  std::map<Comm, std::shared_ptr<Communicator>> communicators;
  // For each two GPUs, the calls that only one of them has made so far, oldest first.
  std::map<std::pair<FakeGpu*, FakeGpu*>, std::deque<std::shared_ptr<Meeting>>> unanswered;
  std::map<std::string, int> calls;
  std::map<std::pair<const FakeGpu*, std::string>, int> failures;
  std::map<const FakeGpu*, Mishap> mishaps;
};

State& state = *new State;  // Guarded by the device mutex.

struct OpenGroup {
  Comm comm = nullptr;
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

std::shared_ptr<Communicator> find(Comm comm) {
  const Lock lock(device_mutex());
  CHECK_THAT(state.communicators.count(comm), "The communicator has been freed.");
  return state.communicators[comm];
}

void deliver(const std::vector<Piece>& sends, const std::vector<Piece>& receives) {
  CHECK(sends.size() == receives.size());
  for (size_t i = 0; i < sends.size(); ++i) {
    CHECK(sends[i].bytes == receives[i].bytes);
    std::memcpy(receives[i].memory, sends[i].memory, sends[i].bytes);
  }
}

// A meeting, and which of its sides is this rank's.
using Seat = std::pair<std::shared_ptr<Meeting>, int>;

Seat join(const std::shared_ptr<Communicator>& comm, int peer, const std::string& call, Side side) {
  FakeGpu* other = comm->members.at(peer);
  CHECK(other != comm->gpu);
  const int own = comm->gpu < other;
  auto& unanswered = state.unanswered[std::minmax(comm->gpu, other)];
  auto meeting = std::make_shared<Meeting>();
  meeting->call = call + " on communicator " + std::to_string(comm->id);
  if (unanswered.empty() || unanswered.front()->sides[own].caller) {
    unanswered.push_back(meeting);
  } else {
    CHECK_THAT(unanswered.front()->call == meeting->call,
               "One rank called " + unanswered.front()->call + ", another " + meeting->call);
    meeting = unanswered.front();
    unanswered.pop_front();
  }
  side.caller = comm;
  meeting->sides[own] = std::move(side);
  return {meeting, own};
}

bool exchange(const std::vector<Seat>& seats) {
  bool all_done = true;
  for (const auto& [meeting, own] : seats) {
    Side &ours = meeting->sides[own], &theirs = meeting->sides[1 - own];
    ours.running = true;
    if (!meeting->done && theirs.running && !theirs.caller->aborted) {
      deliver(ours.sends, theirs.receives);
      deliver(theirs.sends, ours.receives);
      meeting->done = true;
    }
    all_done = all_done && meeting->done;
  }
  return all_done;
}

// Queues one kernel, which exchanges `sides` with those peers and then does `last`.
Result launch(Comm handle, Stream stream, const std::string& call, const std::map<int, Side>& sides,
              std::function<void()> last) {
  const auto comm = find(handle);
  CHECK_THAT(FakeGpu::current() == comm->gpu, "The thread is on another device.");
  std::vector<Seat> seats, first_meetings;
  std::unique_lock lock(device_mutex());
  for (const auto& [peer, side] : sides) {
    seats.push_back(join(comm, peer, call, side));
    if (comm->connected.insert(peer).second) first_meetings.push_back(seats.back());
  }
  lock.unlock();
  for (const Seat& seat : first_meetings) {
    AWAIT((Lock(device_mutex()), comm->aborted || seat.first->sides[1 - seat.second].caller));
  }
  lock.lock();
  if (comm->aborted) return kSystemError;
  std::optional<Mishap> mishap;
  if (auto planned = state.mishaps.extract(comm->gpu)) mishap = planned.mapped();
  comm->gpu->queue(stream, [=] {
    if (comm->aborted) return true;
    if (mishap) {
      if (mishap != Mishap::SilentHang) comm->background = kSystemError;
      return mishap == Mishap::ErrorAndEnd;
    }
    return exchange(seats) && (last(), true);
  });
  return kSuccess;
}

Result collective(Comm handle, Stream stream, const std::string& call, const std::string& arguments,
                  const std::function<Side(int peer)>& side_for, std::function<void()> last) {
  CHECK(!open_group);
  if (fails(call)) return kSystemError;
  const auto comm = find(handle);
  std::map<int, Side> sides;
  for (int peer = 0; peer < static_cast<int>(comm->members.size()); ++peer) {
    if (peer != comm->rank) sides[peer] = side_for(peer);
  }
  return launch(handle, stream, call + "(" + arguments + ")", sides, std::move(last));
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
  if (fails(sends ? "ncclSend" : "ncclRecv")) return open_group->failed = true, kSystemError;
  open_group->comm = comm;
  open_group->stream = stream;
  Side& side = open_group->sides[peer];
  (sends ? side.sends : side.receives).push_back(piece);
  return kSuccess;
}

Result init_rank(Comm* made, int size, UniqueId unique, int rank) {
  FakeGpu* gpu = FakeGpu::current();
  CHECK_THAT(gpu, "The thread has chosen no device.");
  std::unique_lock lock(device_mutex());
  if (fails("ncclCommInitRank")) return kSystemError;
  const int id = std::atoi(unique.internal), generation = state.generation;
  CHECK(id > 0 && id <= state.ids);
  std::vector<FakeGpu*>& members = state.cliques[id];
  members.resize(size);
  CHECK(!std::exchange(members.at(rank), gpu));
  ++state.initializing;
  lock.unlock();
  const auto complete = [&] { return std::count(members.begin(), members.end(), nullptr) == 0; };
  AWAIT((Lock(device_mutex()), complete() || state.generation != generation));
  lock.lock();
  --state.initializing;
  if (!complete()) return kSystemError;
  const auto comm = std::make_shared<Communicator>(Communicator{id, rank, gpu, members, {}});
  state.communicators[*made = reinterpret_cast<Comm>(comm.get())] = comm;
  return kSuccess;
}

Result abort_communicator(Comm handle) {
  const auto comm = find(handle);
  std::unique_lock lock(device_mutex());
  CHECK(!std::exchange(comm->aborted, true));
  lock.unlock();
  comm->gpu->synchronize();
  lock.lock();
  state.communicators.erase(handle);
  return kSuccess;
}

Result end_group() {
  const OpenGroup group = *std::exchange(open_group, std::nullopt);
  if (group.failed) return kInvalidUsage;
  if (fails("ncclGroupEnd")) return kSystemError;
  return launch(group.comm, group.stream, "a group", group.sides, [] {});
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
  const auto sources = std::make_shared<std::vector<const void*>>(1, own.memory);
  const auto landings = std::make_shared<std::deque<std::vector<char>>>();
  const auto side_for = [&](int) {
    char* landing = landings->emplace_back(own.bytes).data();
    sources->push_back(landing);
    return Side{{own}, {{landing, own.bytes}}, {}};
  };
  const std::string arguments =
      std::to_string(count) + ", " + std::to_string(type) + ", " + std::to_string(op);
  return collective(comm, stream, "ncclAllReduce", arguments, side_for, [=] {
    cpu::portable_kernels().reduce({sources->data(), static_cast<int>(landings->size() + 1),
                                    memory_behind(output), static_cast<int64_t>(count),
                                    dtype_of(type), op == kSum ? ReduceOp::Sum : ReduceOp::Product},
                                   nullptr);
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
  api.CommInitRank = init_rank;
  api.CommGetAsyncError = [](Comm handle, Result* result) {
    const Lock lock(device_mutex());
    const auto comm = find(handle);
    *result = comm->background;
    return fails("ncclCommGetAsyncError", comm->gpu) ? kSystemError : kSuccess;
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

void fail_kernel(const FakeGpu& gpu, Mishap mishap) {
  const Lock lock(device_mutex());
  state.mishaps[&gpu] = mishap;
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
  AWAIT((Lock(device_mutex()), ++state.generation, state.initializing == 0));
  const Lock lock(device_mutex());
  state.unanswered.clear();
  state.calls.clear();
  state.failures.clear();
  state.mishaps.clear();
}

}  // namespace horosign::testing::fake_nccl

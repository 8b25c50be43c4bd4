// One rank's word that it is ready for an operation. `fields` lists what travels, for wire.cpp.
#pragma once

#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "collectives/vote.h"
#include "engine/rank_set.h"

namespace horosign {

// The Python package holds the same numbers for Kind and Op.
enum class Kind : uint8_t {
  Allreduce,
  Allgather,
  Broadcast,
  Alltoall,
  Reducescatter,
  Barrier,
  Join,
  Cast,
  Ballot,
  Verdict,
  Flush,
  Mean,
};

enum class Op : uint8_t { Average, Sum, Adasum, Min, Max, Product, MajorityVote };

// Where an operation runs. Of the members' answers, the last in this order holds for all.
enum class Placement : uint8_t {
  Cpu,
  Gpu,
  // Another engine, or torch, uses NCCL on that GPU. Kernels of two communicators that threads
  // launch in no common order can wait for each other for ever.
  GpuWithNcclTaken,
};

struct TensorType {
  DType dtype{};
  std::vector<int64_t> shape;

  int64_t row_elements() const {
    int64_t elements = 1;
    for (size_t i = 1; i < shape.size(); ++i) elements *= shape[i];
    return elements;
  }
  int64_t numel() const { return shape.empty() ? 1 : shape[0] * row_elements(); }
  size_t bytes() const { return numel() * element_bytes(dtype); }

  auto fields() { return std::tie(dtype, shape); }
};

// How the members' numbers are combined.
struct Reducing {
  Op op{};  // Never MajorityVote, which has a request of its own.
  double prescale = 1, postscale = 1;

  auto fields() { return std::tie(op, prescale, postscale); }
};

struct AllreduceRequest {
  static constexpr Kind kKind = Kind::Allreduce;
  Reducing how;

  auto fields() { return std::tie(how); }
};

// To the user it is an allreduce, so the two match by name and are then found to differ.
struct MajorityVoteRequest {
  static constexpr Kind kKind = Kind::Allreduce;
  Exchange exchange{};
  bool abstain = false;
  int64_t step = 0;
  int64_t nonfinite = -1;  // One of this rank's tensors that holds a NaN or an infinity, or -1.

  auto fields() { return std::tie(exchange, abstain, step, nonfinite); }
};

struct AllgatherRequest {
  static constexpr Kind kKind = Kind::Allgather;
  Reducing how;  // What the members will do with the rows. The engine only sees that they agree.

  auto fields() { return std::tie(how); }
};

struct BroadcastRequest {
  static constexpr Kind kKind = Kind::Broadcast;
  int32_t root = 0;

  auto fields() { return std::tie(root); }
};

struct AlltoallRequest {
  static constexpr Kind kKind = Kind::Alltoall;
  std::vector<int64_t> splits;  // This rank's rows for each member.

  auto fields() { return std::tie(splits); }
};

struct ReducescatterRequest {
  static constexpr Kind kKind = Kind::Reducescatter;
  Reducing how;

  auto fields() { return std::tie(how); }
};

struct BarrierRequest {
  static constexpr Kind kKind = Kind::Barrier;
  std::string report;          // Here and below: bytes that are passed on to every member.
  bool awaits_joined = false;  // A rank takes part in this one even from inside join().

  auto fields() { return std::tie(report, awaits_joined); }
};

struct JoinRequest {
  static constexpr Kind kKind = Kind::Join;

  auto fields() { return std::tie(); }
};

// An exchange of ballots that an optimizer has packed.
struct CastRequest {
  static constexpr Kind kKind = Kind::Cast;
  int64_t words = 0;  // Of one plane.
  Exchange exchange{};
  bool abstain = false, carries = false;
  std::string report;

  auto fields() { return std::tie(words, exchange, abstain, carries, report); }
};

// An exchange of local steps. Its one tensor has a row for each block: the five Int16 of a Block,
// or 64 floats that are averaged whole.
struct MeanRequest {
  static constexpr Kind kKind = Kind::Mean;
  Exchange exchange{};
  // Its rank takes no more steps, and only serves the others. If all say so, nothing is sent.
  bool is_optional = false;

  auto fields() { return std::tie(exchange, is_optional); }
};

// The next four make up asynchronous rounds: see rounds.h.

// Always of two planes.
struct BallotRequest {
  static constexpr Kind kKind = Kind::Ballot;
  int64_t words = 0;  // Of one plane.
  Exchange exchange{};
  int64_t commits_seen = 0;  // The other ranks' commits in the weights behind it.
  double discard_lag = 0;
  int32_t quorum = 0;
  std::string report;

  auto fields() { return std::tie(words, exchange, commits_seen, discard_lag, quorum, report); }
};

struct VerdictRequest {
  static constexpr Kind kKind = Kind::Verdict;

  auto fields() { return std::tie(); }
};

struct FlushRequest {
  static constexpr Kind kKind = Kind::Flush;

  auto fields() { return std::tie(); }
};

struct WithdrawalRequest {
  static constexpr Kind kKind = Kind::Flush;

  auto fields() { return std::tie(); }
};

struct Request {
  using Details =
      std::variant<AllreduceRequest, MajorityVoteRequest, AllgatherRequest, BroadcastRequest,
                   AlltoallRequest, ReducescatterRequest, BarrierRequest, JoinRequest, CastRequest,
                   BallotRequest, VerdictRequest, FlushRequest, WithdrawalRequest, MeanRequest>;

  uint64_t id = 0;  // Its sender's own, from 1 up.

  // Requests match when these three and the kind are equal. A user's name has the count -1.
  RankSet members;
  std::string name;
  int64_t count = -1;

  std::vector<TensorType> tensors;  // None from BarrierRequest to WithdrawalRequest.
  Placement placement = Placement::Cpu;
  bool quiet = false;  // The others may never submit it, so it is no sign of a stall.

  Details details;

  bool on_gpu() const { return placement != Placement::Cpu; }
  Kind kind() const {
    return std::visit([](const auto& own) { return own.kKind; }, details);
  }
  template <typename... Any>
  bool is() const {
    return (std::holds_alternative<Any>(details) || ...);
  }
  bool is_of_rounds() const {
    return is<BallotRequest, VerdictRequest, FlushRequest, WithdrawalRequest>();
  }

  bool awaits_joined() const {
    const auto* barrier = std::get_if<BarrierRequest>(&details);
    return is<MeanRequest>() || (barrier && barrier->awaits_joined);
  }

  // What several kinds have, or null for the others.
  const Reducing* reducing() const {
    if (const auto* own = std::get_if<AllreduceRequest>(&details)) return &own->how;
    if (const auto* own = std::get_if<AllgatherRequest>(&details)) return &own->how;
    if (const auto* own = std::get_if<ReducescatterRequest>(&details)) return &own->how;
    return nullptr;
  }
  const std::string* report() const {
    if (const auto* own = std::get_if<BarrierRequest>(&details)) return &own->report;
    if (const auto* own = std::get_if<CastRequest>(&details)) return &own->report;
    if (const auto* own = std::get_if<BallotRequest>(&details)) return &own->report;
    return nullptr;
  }

  // The size of its tensors, or of one plane of its packed ballot.
  size_t bytes() const {
    if (const auto* own = std::get_if<CastRequest>(&details))
      return planes_bytes(own->words, false);
    if (const auto* own = std::get_if<BallotRequest>(&details))
      return planes_bytes(own->words, false);
    size_t bytes = 0;
    for (const TensorType& tensor : tensors) bytes += tensor.bytes();
    return bytes;
  }

  auto fields() { return std::tie(id, members, name, count, tensors, placement, quiet, details); }
};

}  // namespace horosign

// What the engines tell each other. `fields` lists what travels, for wire.cpp.
#pragma once

#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "collectives/vote.h"
#include "engine/rank_set.h"

namespace horosign {

// horosign/_job/session.py holds the same numbers for Kind, Op and Failure.
enum class Kind : uint8_t {
  Allreduce,
  Allgather,
  Broadcast,
  Alltoall,
  Reducescatter,
  Barrier,
  Join,
  Cast,  // An exchange of ballots that an optimizer has packed.
  // The three that make up asynchronous rounds: see rounds.h.
  Ballot,
  Verdict,
  Flush,
};

enum class Op : uint8_t { Average, Sum, Adasum, Min, Max, Product, MajorityVote };

enum class Failure : uint8_t { None, Other, Mismatch, NonFinite, RankLost };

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

// One rank's word that it is ready for an operation.
struct Request {
  uint64_t id = 0;  // Its sender's own, from 1 up.

  // Requests match when these four are equal. A user's name has the count -1.
  Kind kind{};
  RankSet members;
  std::string name;
  int64_t count = -1;

  // The members must agree on these. A packed ballot is an Int64 tensor of one plane's words.
  std::vector<TensorType> tensors;
  bool on_gpu = false;
  Op op{};
  double prescale = 1, postscale = 1;
  int32_t root = 0;
  Exchange exchange{};
  bool abstain = false, carries = false;
  int64_t step = 0;

  std::vector<int64_t> splits;
  int64_t nonfinite = -1;  // A tensor of a vote that holds a NaN or an infinity.
  bool quiet = false;      // The others may never submit it, so it is no sign of a stall.
  std::string note;        // Passed on to every member.

  // Of a Ballot: the other ranks' commits in the weights behind it, and the rules of its round.
  int64_t commits_seen = 0;
  double discard_lag = 0;
  int32_t quorum = 0;

  auto fields() {
    return std::tie(id, kind, members, name, count, tensors, on_gpu, op, prescale, postscale, root,
                    exchange, abstain, carries, step, splits, nonfinite, quiet, note, commits_seen,
                    discard_lag, quorum);
  }
};

// A note and all who sent it. Ranks nearly always say the same, so an answer does not grow with N.
struct Note {
  std::string text;
  RankSet ranks;

  auto fields() { return std::tie(text, ranks); }
};

// What the sequencer tells one rank about one of its requests.
struct Outcome {
  uint64_t id = 0;
  Failure failure{};
  std::string error;
  std::vector<Note> notes;
  // Allgather and Alltoall: the rows from each member, tensor after tensor. Join: the last rank.
  // Verdict: its words, its Exchange and, for the first member, each member's discards so far.
  // Flush: those discards. Ballot: 1 if discarded.
  std::vector<int64_t> numbers;
  uint64_t ballot_id = 0;  // Of a Verdict: this rank's Ballot in it, or 0.

  auto fields() { return std::tie(id, failure, error, notes, numbers, ballot_id); }
};

// Operations that run as one program among `ranks`. With the number 0 they end here, unlaunched.
struct Launch {
  uint64_t number = 0;
  RankSet ranks;
  std::vector<Outcome> outcomes;

  auto fields() { return std::tie(number, ranks, outcomes); }
};

// A stretch of one rank's time, in microseconds since the engines started.
struct Span {
  std::string name, phase;
  int64_t start_us = 0, length_us = 0;

  auto fields() { return std::tie(name, phase, start_us, length_us); }
};

struct Submit {
  std::vector<Request> requests;
  auto fields() { return std::tie(requests); }
};

struct Decide {
  std::vector<Launch> launches;
  auto fields() { return std::tie(launches); }
};

struct Ping {
  auto fields() { return std::tie(); }
};

struct Pong {
  double blocked_seconds = 0;  // How long a thread has waited for an operation to be matched.
  auto fields() { return std::tie(blocked_seconds); }
};

struct Abort {
  Failure failure{};
  std::string error;
  auto fields() { return std::tie(failure, error); }
};

struct Trace {
  std::vector<Span> spans;
  auto fields() { return std::tie(spans); }
};

// A rank says Left when it will submit no more. Once all have, rank 0 says Closing; each says
// Drained when its last transfer and ping have ended; rank 0 says Closed. So no message is ever in
// flight on a communicator that has been freed.
enum class Stage : uint8_t { Open, Left, Closing, Drained, Closed };

struct Farewell {
  Stage stage{};
  auto fields() { return std::tie(stage); }
};

using Control = std::variant<Submit, Decide, Ping, Pong, Abort, Trace, Farewell>;

std::string encode(Control message);
// Throws std::runtime_error for anything that encode cannot have made.
Control decode(std::string_view bytes);

}  // namespace horosign

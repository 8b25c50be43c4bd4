// What the engines tell each other. `fields` lists what travels, for wire.cpp.
#pragma once

#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "engine/outcome.h"
#include "engine/request.h"

namespace horosign {

// Operations that run as one program among `ranks`. With the number 0 they end here, unlaunched.
struct Launch {
  uint64_t number = 0;
  RankSet ranks;
  std::vector<Outcome> outcomes;
  Placement placement = Placement::Cpu;

  auto fields() { return std::tie(number, ranks, outcomes, placement); }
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
  uint64_t oldest_launch = 0;  // Of those that have not ended, or 0.
  auto fields() { return std::tie(blocked_seconds, oldest_launch); }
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

// A warning for the console of another host.
struct Notice {
  std::string text;
  auto fields() { return std::tie(text); }
};

// A rank says Left when it will submit no more. Once all have, rank 0 says Closing; each says
// Drained when its last transfer and ping have ended; rank 0 says Closed. So no message is ever in
// flight on a communicator that has been freed.
enum class Stage : uint8_t { Open, Left, Closing, Drained, Closed };

struct Farewell {
  Stage stage{};
  auto fields() { return std::tie(stage); }
};

using Control = std::variant<Submit, Decide, Ping, Pong, Abort, Trace, Farewell, Notice>;

std::string encode(Control message);
// Throws std::runtime_error for anything that encode cannot have made.
Control decode(std::string_view bytes);

}  // namespace horosign

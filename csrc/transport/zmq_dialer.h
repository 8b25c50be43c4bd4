// The connections that a rank opens to its peers, and what becomes of each.
#pragma once

#include <map>
#include <optional>

#include "transport/zmq_socket.h"

namespace horosign::zmq {

// One socket serves all, so a peer costs no descriptors but those of its connections.
class Dialer {
 public:
  Dialer(const Context& context, const std::optional<Keys>& keys, int64_t most_bytes);
  ~Dialer();

  // Calls again and again until a handshake succeeds, and then sends `greeting`.
  void call(int peer, const Endpoint& endpoint, std::string_view job, std::string_view greeting);
  // Drops what has come from that peer and has not been received.
  void hang_up(int peer);
  // The next message and its sender.
  std::optional<std::pair<int, Part>> receive();
  // The peers whose connections have broken since the last call. What came before the break can
  // be received at once.
  std::vector<int> take_broken();

  // Whether calls have failed so steadily that more are of no use.
  bool is_hopeless(int peer) const;
  // Why nothing has come from that peer, and what to do about it.
  const char* obstacle(int peer) const;

 private:
  // A later one tells more, and is kept: a peer that has refused the handshake will soon be gone.
  enum class Refusal { None, Connection, HangUp, Protocol, Mechanism, Credentials };

  struct Call {
    std::string endpoint;
    bool is_through = false;
    Refusal refusal = Refusal::None;
    int refusals = 0;
    Time first_refused;
  };

  static void refused(Call& call, Refusal refusal);

  Socket socket_, monitor_;
  const bool has_keys_;
  std::map<int, Call> calls_;
  std::map<std::string, int, std::less<>> peers_;  // By endpoint.
};

}  // namespace horosign::zmq

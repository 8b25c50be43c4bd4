// A rank's open port, and who is let in there.
#pragma once

#include <optional>

#include "transport/zmq_socket.h"

namespace horosign::zmq {

// libzmq keeps the parts of a message until the last has come, however many there are. So a
// stranger must not get as far as sending one: the handshake asks for the client's key, or where
// there are no keys for the job's id as a password.
class Listener {
 public:
  // On the first free port from `first.port` to `last_port`. Port 0 is any.
  Listener(const Context& context, Endpoint first, int last_port, const std::optional<Keys>& keys);
  ~Listener();

  int port() const { return port_; }
  // Ends the handshakes that wait for a judgement.
  void admit(std::string_view job);

  Socket socket;

 private:
  Socket judge_;            // ZeroMQ's authentication protocol, ZAP, asks here.
  std::string client_key_;  // Public. Empty without keys.
  int port_ = 0;
};

}  // namespace horosign::zmq

// Real ZeroMQ meshes in one process, and plain TCP to put between and beside them.
#pragma once

#include <atomic>

#include "transport/zmq_mesh.h"

namespace horosign::testing {

using MaybeKeys = std::optional<zmq::Keys>;

// The libzmq that the variable LIBZMQ names, loaded.
const std::string& libzmq();
std::shared_ptr<zmq::Mesh> listening_mesh(const MaybeKeys& keys = {},
                                          const std::string& address = "127.0.0.1");

struct Loopback {
  explicit Loopback(int size, const MaybeKeys& keys = {}, const std::string& address = "127.0.0.1");

  // Each rank's error, which is empty if it has connected.
  std::vector<std::string> try_to_connect(double seconds);
  Loopback& connect();
  // Among all ranks.
  std::unique_ptr<Transport> channel(int rank, uint64_t number) const;

  std::vector<std::shared_ptr<zmq::Mesh>> meshes;  // A null one does not connect.
  std::vector<zmq::Endpoint> announced;
  std::vector<std::string> jobs;
};

// A TCP socket on 127.0.0.1.
class Tcp {
 public:
  // One that does not listen refuses every call.
  static Tcp at_any_port(bool listens);
  static Tcp connected_to(int port);
  Tcp(Tcp&& other) : descriptor(std::exchange(other.descriptor, -1)) {}
  ~Tcp();

  int port() const;
  Tcp accept() const;
  bool is_readable() const;
  // Returns false once the other end has hung up.
  bool write(std::string_view bytes) const;
  // What has come, without waiting. Nothing once the other end has hung up.
  std::optional<std::string> read() const;

 private:
  explicit Tcp(int descriptor);
  int descriptor;
};

// Stands before a rank's port, and so carries all that the rank sends.
class Relay {
 public:
  Relay(Loopback& loopback, int rank);
  ~Relay();

  // Ends the connections that it has now. It still takes new ones.
  void cut() { cuts_ = true; }
  // Ends the relay, and gives all that the rank has sent.
  std::string capture();

  std::atomic<int64_t> allowance{INT64_MAX};  // The bytes that it will still take from the rank.

 private:
  void run(int port);

  const Tcp listener_ = Tcp::at_any_port(true);
  std::atomic<bool> cuts_{false}, stops_{false};
  std::string captured_;
  std::thread thread_;
};

}  // namespace horosign::testing

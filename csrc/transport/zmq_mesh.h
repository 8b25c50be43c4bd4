// A process's ZeroMQ links to all that were launched with it, for any thread, engine after engine.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "transport/zmq_switchboard.h"

namespace horosign::zmq {

// As with MPI, whoever polls a transfer moves the bytes. A thread of the mesh's own looks in now
// and then, so that peers are answered while no engine runs. horosign/_core.pyi has the details of
// each call.
class Mesh : public std::enable_shared_from_this<Mesh> {
 public:
  // Called now and then during a wait, with no lock held. It may throw to end the wait.
  using Interrupt = std::function<void()>;

  // To its peers, a mesh that is dropped without `close` has died.
  static std::shared_ptr<Mesh> listen(const std::string& library, const Endpoint& first,
                                      int last_port, const std::optional<Keys>& keys);
  ~Mesh();

  int port() const { return port_; }
  bool encrypts() const { return encrypts_; }
  void connect(const std::string& job, int rank, const std::vector<Endpoint>& peers,
               double timeout_seconds, const Interrupt& interrupt);
  std::string address(int rank);

  void send(int to, const std::string& topic, const std::string& value);
  std::optional<std::string> receive(int from, const std::string& topic, double timeout_seconds,
                                     const Interrupt& interrupt);

  // A transport whose rank i is `ranks[i]`.
  std::unique_ptr<Transport> channel(uint64_t number, std::vector<int> ranks);
  void revoke(uint64_t number, const std::string& reason);

  std::vector<int> dead();
  bool has_closed(int rank);
  void close(const std::string& error);

 private:
  class Channel;
  using Lock = std::unique_lock<std::mutex>;

  Mesh(const std::string& library, const Endpoint& first, int last_port,
       const std::optional<Keys>& keys);

  bool is_in_child() const;
  Lock lock();
  // With the lock held. Throws once the mesh has closed or failed.
  Switchboard& board();
  // The same, and throws unless it has connected and `rank` is one of the launch.
  Switchboard& board_with(int rank);
  // Pumps until `over`, and returns false if the time ran out first.
  bool pump_until(const std::function<bool()>& over, double seconds, const Interrupt& interrupt);
  void keep();

  const int process_;
  const bool encrypts_;
  std::mutex mutex_;  // Guards the next five.
  std::unique_ptr<Switchboard> board_;
  std::string failure_;    // Of the mesh's own thread.
  std::vector<int> dead_;  // Once there is no board.
  bool is_closing_ = false;
  bool is_dropped_ = false;
  const int port_;
  std::condition_variable keeper_wakes_;
  std::thread keeper_;
};

}  // namespace horosign::zmq

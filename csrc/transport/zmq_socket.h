// Owners of libzmq's contexts, sockets and messages. No call on a socket waits.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "transport/zmq_api.h"

namespace horosign::zmq {

using Time = std::chrono::steady_clock::time_point;
inline Time now() { return std::chrono::steady_clock::now(); }

// CURVE's two secret keys, of 32 bytes each. All ranks have the same.
struct Keys {
  std::string server, client;
};

struct Endpoint {
  std::string address;  // Numeric.
  int port = 0;

  bool is_ipv6() const { return address.find(':') != std::string::npos; }
  // As "10.0.0.2:5000" or "[::1]:5000", spelled as libzmq's monitors spell it.
  // Throws std::invalid_argument unless the address is numeric.
  std::string text() const;
};

class Context {
 public:
  explicit Context(const std::string& library);
  Context(const Context&) = delete;
  // Waits for its sockets' linger at most.
  ~Context();

  std::string public_key(const std::string& secret_key) const;
  // Throws the error that the last call has left in errno.
  [[noreturn]] void fail(const std::string& call) const;

  const Api api;
  void* const handle;
};

// One part of a message.
class Part {
 public:
  explicit Part(const Api& api);
  // Lends libzmq the memory, until it calls `release(data, hint)` on any thread.
  Part(const Api& api, void* data, size_t bytes, void (*release)(void*, void*), void* hint);

  std::string_view view() const;
  Msg* get() const { return msg_.get(); }

 private:
  struct Close {
    const Api* api;
    void operator()(Msg* msg) const;
  };

  std::unique_ptr<Msg, Close> msg_;
};

// For one thread at a time. Unless told otherwise, it drops what is unsent when it closes.
class Socket {
 public:
  Socket(const Context& context, Type type);

  void set(Option option, int value) { set_bytes(option, &value, sizeof value); }
  void set(Option option, std::string_view value) { set_bytes(option, value.data(), value.size()); }
  // For a socket over TCP whose peers send parts of up to `most_bytes`, and are hung up on if not.
  void prepare_for_tcp(int64_t most_bytes);
  // Returns false if the endpoint is in use.
  bool bind(const std::string& endpoint);
  int bound_port() const;
  void connect(const std::string& endpoint);
  void disconnect(const std::string& endpoint);
  // Sends these reports to a kPair socket that connects to `endpoint`, which it must do at once.
  void monitor(const char* endpoint, int reports);
  void stop_monitor() noexcept;

  // Both return false if the first part names a connection that a kRouter does not have.
  bool send(const std::vector<std::string_view>& parts);
  bool send(std::string_view route, Part body);
  // All parts of the next message, or none.
  std::vector<Part> receive();

 private:
  void set_bytes(Option option, const void* value, size_t bytes);
  bool send_part(std::string_view part, bool more);

  const Context& context_;
  const Api& api_;
  std::unique_ptr<void, int (*)(void*)> handle_;
};

}  // namespace horosign::zmq

#include "transport/zmq_socket.h"

#include <netdb.h>

#include <cerrno>
#include <new>
#include <stdexcept>

namespace horosign::zmq {
namespace {

constexpr size_t kKeyBytes = 32, kKeyLetters = 40;
// Routers forget a connection that has been silent for some minutes.
constexpr int kKeepaliveSeconds = 60;

// Even a call that does not wait looks into its mailbox with poll(), which a signal can interrupt.
template <typename Call>
bool succeeds(Call call) {
  while (call() < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

}  // namespace

std::string Endpoint::text() const {
  addrinfo hints{}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST;
  char host[NI_MAXHOST];
  int error = getaddrinfo(address.c_str(), nullptr, &hints, &found);
  if (!error) {
    error = getnameinfo(found->ai_addr, found->ai_addrlen, host, sizeof host, nullptr, 0,
                        NI_NUMERICHOST);
    freeaddrinfo(found);
  }
  if (error) throw std::invalid_argument("'" + address + "' is not a numeric IP address");
  if (port < 0 || port > UINT16_MAX) {
    throw std::invalid_argument(std::to_string(port) + " is not a port");
  }
  return (is_ipv6() ? "[" + std::string(host) + "]" : host) + ":" + std::to_string(port);
}

Context::Context(const std::string& library) : api(library), handle(api.ctx_new()) {
  if (!handle) fail("zmq_ctx_new");
}

Context::~Context() {
  succeeds([&] { return api.ctx_term(handle); });
}

std::string Context::public_key(const std::string& secret_key) const {
  if (secret_key.size() != kKeyBytes) throw std::invalid_argument("a key must have 32 bytes");
  char secret_text[kKeyLetters + 1], public_text[kKeyLetters + 1];
  api.z85_encode(secret_text, reinterpret_cast<const unsigned char*>(secret_key.data()), kKeyBytes);
  if (api.curve_public(public_text, secret_text) != 0) {
    throw std::runtime_error(
        "HOROSIGN_SECRET needs CURVE, which this libzmq lacks; install pyzmq from its wheel");
  }
  std::string key(kKeyBytes, '\0');
  api.z85_decode(reinterpret_cast<unsigned char*>(key.data()), public_text);
  return key;
}

void Context::fail(const std::string& call) const {
  const int error = errno;
  throw std::runtime_error(call + " failed: " + api.strerror(error));
}

Part::Part(const Api& api) : msg_(new Msg, Close{&api}) { api.msg_init(get()); }

Part::Part(const Api& api, void* data, size_t bytes, void (*release)(void*, void*), void* hint)
    : Part(api) {
  if (api.msg_init_data(get(), data, bytes, release, hint) == 0) return;
  api.msg_init(get());
  release(data, hint);
  throw std::bad_alloc();
}

std::string_view Part::view() const {
  const Api& api = *msg_.get_deleter().api;
  return {static_cast<const char*>(api.msg_data(get())), api.msg_size(get())};
}

void Part::Close::operator()(Msg* msg) const {
  api->msg_close(msg);
  delete msg;
}

Socket::Socket(const Context& context, Type type)
    : context_(context), api_(context.api), handle_(api_.socket(context.handle, type), api_.close) {
  if (!handle_) context.fail("zmq_socket");
  set(kLinger, 0);
  if (type == kRouter) set(kRouterMandatory, 1);
}

void Socket::set_bytes(Option option, const void* value, size_t bytes) {
  if (api_.setsockopt(handle_.get(), option, value, bytes) == 0) return;
  context_.fail("zmq_setsockopt " + std::to_string(option));
}

void Socket::prepare_for_tcp(int64_t most_bytes) {
  set_bytes(kMaxmsgsize, &most_bytes, sizeof most_bytes);
  set(kTcpKeepalive, 1);
  set(kTcpKeepaliveIdle, kKeepaliveSeconds);
}

bool Socket::bind(const std::string& endpoint) {
  if (succeeds([&] { return api_.bind(handle_.get(), endpoint.c_str()); })) return true;
  if (errno != EADDRINUSE) context_.fail("listening on " + endpoint);
  return false;
}

int Socket::bound_port() const {
  char text[NI_MAXHOST];
  size_t bytes = sizeof text;
  if (api_.getsockopt(handle_.get(), kLastEndpoint, text, &bytes) != 0) {
    context_.fail("zmq_getsockopt");
  }
  const std::string endpoint = text;
  return std::stoi(endpoint.substr(endpoint.rfind(':') + 1));
}

void Socket::connect(const std::string& endpoint) {
  if (succeeds([&] { return api_.connect(handle_.get(), endpoint.c_str()); })) return;
  context_.fail("connecting to " + endpoint);
}

void Socket::disconnect(const std::string& endpoint) {
  if (succeeds([&] { return api_.disconnect(handle_.get(), endpoint.c_str()); })) return;
  context_.fail("disconnecting from " + endpoint);
}

void Socket::monitor(const char* endpoint, int reports) {
  if (succeeds([&] { return api_.socket_monitor(handle_.get(), endpoint, reports); })) return;
  context_.fail("zmq_socket_monitor");
}

void Socket::stop_monitor() noexcept { api_.socket_monitor(handle_.get(), nullptr, 0); }

bool Socket::send_part(std::string_view part, bool more) {
  const int flags = kDontwait | (more ? kSndmore : 0);
  if (succeeds([&] { return api_.send(handle_.get(), part.data(), part.size(), flags); })) {
    return true;
  }
  if (errno != EHOSTUNREACH) context_.fail("zmq_send");
  return false;
}

bool Socket::send(const std::vector<std::string_view>& parts) {
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!send_part(parts[i], i + 1 < parts.size())) return false;
  }
  return true;
}

bool Socket::send(std::string_view route, Part body) {
  if (!send_part(route, true)) return false;
  if (succeeds([&] { return api_.msg_send(body.get(), handle_.get(), kDontwait); })) return true;
  context_.fail("zmq_msg_send");
}

std::vector<Part> Socket::receive() {
  std::vector<Part> parts;
  do {
    Part part(api_);
    if (!succeeds([&] { return api_.msg_recv(part.get(), handle_.get(), kDontwait); })) {
      if (errno != EAGAIN || !parts.empty()) context_.fail("zmq_msg_recv");
      break;
    }
    parts.push_back(std::move(part));
  } while (api_.msg_more(parts.back().get()));
  return parts;
}

}  // namespace horosign::zmq

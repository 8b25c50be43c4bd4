#include "transport/zmq_listener.h"

#include <dirent.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <stdexcept>

namespace horosign::zmq {
namespace {

// Only handshakes and greetings come in here.
constexpr int64_t kMostGreetingBytes = 1024;
constexpr int kMostWaitingGreetings = 4;
// After this long an idle connection is hung up on.
constexpr int kHandshakeMilliseconds = 30'000;
constexpr int kLingerMilliseconds = 500;
// All peers call at once. The kernel lowers this to its own limit.
constexpr int kWaitingCalls = 4096;

// The parts of a ZAP request, from RFC 27.
enum ZapPart { kVersion, kRequestId, kMechanism = 5, kClientKey = 6, kPassword = 7 };

// By port. The child of a fork can take no lock.
std::atomic<bool> is_listening[UINT16_MAX + 1];

bool is_at_listening_port(int descriptor) {
  sockaddr_storage address{};
  int type = 0;
  socklen_t address_bytes = sizeof address, type_bytes = sizeof type;
  if (getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &address_bytes) != 0 ||
      getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &type, &type_bytes) != 0 || type != SOCK_STREAM) {
    return false;
  }
  if (address.ss_family == AF_INET) {
    return is_listening[ntohs(reinterpret_cast<sockaddr_in*>(&address)->sin_port)];
  }
  return address.ss_family == AF_INET6 &&
         is_listening[ntohs(reinterpret_cast<sockaddr_in6*>(&address)->sin6_port)];
}

// A forked child, such as a DataLoader's worker, would keep a dead rank's connections open, and
// the peers would take that rank for frozen. libzmq closes them only on exec.
void close_ports_in_child() {
  DIR* descriptors = opendir("/dev/fd");
  if (!descriptors) return;
  while (const dirent* entry = readdir(descriptors)) {
    const int descriptor = std::atoi(entry->d_name);
    if (entry->d_name[0] != '.' && is_at_listening_port(descriptor)) close(descriptor);
  }
  closedir(descriptors);
}

}  // namespace

Listener::Listener(const Context& context, Endpoint first, int last_port,
                   const std::optional<Keys>& keys)
    : socket(context, kRouter), judge_(context, kRep) {
  if (last_port < first.port || last_port > UINT16_MAX || (first.port == 0 && last_port != 0)) {
    throw std::invalid_argument(std::to_string(first.port) + " to " + std::to_string(last_port) +
                                " is not a range of ports");
  }
  // First, since without a judge libzmq may admit anyone.
  if (!judge_.bind("inproc://zeromq.zap.01")) context.fail("starting ZAP");
  socket.set(kZapDomain, "horosign");
  if (keys) {
    client_key_ = context.public_key(keys->client);
    context.public_key(keys->server);  // Checks its length.
    socket.set(kCurveServer, 1);
    socket.set(kCurveSecretkey, keys->server);
  } else {
    socket.set(kPlainServer, 1);
  }
  socket.prepare_for_tcp(kMostGreetingBytes);
  socket.set(kRcvhwm, kMostWaitingGreetings);
  socket.set(kSndhwm, 0);  // Links bounds that queue, in bytes.
  socket.set(kHandshakeIvl, kHandshakeMilliseconds);
  socket.set(kLinger, kLingerMilliseconds);
  socket.set(kBacklog, kWaitingCalls);
  socket.set(kIpv6, first.is_ipv6());
  for (Endpoint at = first; !socket.bind("tcp://" + at.text()); ++at.port) {
    if (at.port < last_port) continue;
    throw std::runtime_error("no port is free from " + first.text() + " to " + at.text() +
                             "; allow a port for each rank of this host in HOROSIGN_PORTS, or stop "
                             "the programs that use these ports");
  }
  port_ = socket.bound_port();
  static const int error = pthread_atfork(nullptr, nullptr, close_ports_in_child);
  if (error) throw std::bad_alloc();
  is_listening[port_] = true;
}

Listener::~Listener() { is_listening[port_] = false; }

void Listener::admit(std::string_view job) {
  for (std::vector<Part> request; !(request = judge_.receive()).empty();) {
    const auto has = [&](ZapPart part, std::string_view value) {
      return part < request.size() && request[part].view() == value;
    };
    const bool is_ours = client_key_.empty()
                             ? has(kMechanism, "PLAIN") && has(kPassword, job)
                             : has(kMechanism, "CURVE") && has(kClientKey, client_key_);
    judge_.send({request.at(kVersion).view(), request.at(kRequestId).view(),
                 is_ours ? "200" : "400", "", "", ""});
  }
}

}  // namespace horosign::zmq

#include "loopback.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <poll.h>
#include <unistd.h>

#include <list>
#include <numeric>

#include "check.h"

// These are not instrumented, so ThreadSanitizer cannot see how libzmq's queues order their work.
extern "C" const char* __tsan_default_suppressions() {
  return "called_from_lib:libzmq\ncalled_from_lib:libsodium\n";
}

namespace horosign::testing {
namespace {

sockaddr_in local_address(int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return address;
}

}  // namespace

const std::string& libzmq() {
  static const std::string path = [] {
    const char* path = std::getenv("LIBZMQ");
    CHECK_THAT(path && dlopen(path, RTLD_NOW), "LIBZMQ must name the library.");
    return path;
  }();
  return path;
}

std::shared_ptr<zmq::Mesh> listening_mesh(const MaybeKeys& keys, const std::string& address) {
  return zmq::Mesh::listen(libzmq(), {address, 0}, 0, keys);
}

Loopback::Loopback(int size, const MaybeKeys& keys, const std::string& address)
    : jobs(size, "this job") {
  for (int rank = 0; rank < size; ++rank) {
    announced.push_back({address, meshes.emplace_back(listening_mesh(keys, address))->port()});
  }
}

std::vector<std::string> Loopback::try_to_connect(double seconds) {
  std::vector<std::string> errors(meshes.size());
  std::vector<std::thread> threads;
  for (int rank = 0; rank < static_cast<int>(meshes.size()); ++rank) {
    if (!meshes[rank]) continue;
    threads.emplace_back([&, rank] {
      try {
        meshes[rank]->connect(jobs[rank], rank, announced, seconds, [] {});
      } catch (const LinkError& error) {
        errors[rank] = error.what();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return errors;
}

Loopback& Loopback::connect() {
  for (const std::string& error : try_to_connect(60)) CHECK_THAT(error.empty(), error);
  return *this;
}

std::unique_ptr<Transport> Loopback::channel(int rank, uint64_t number) const {
  std::vector<int> ranks(meshes.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return meshes[rank]->channel(number, ranks);
}

Tcp::Tcp(int descriptor) : descriptor(descriptor) { CHECK(descriptor >= 0); }

Tcp::~Tcp() {
  if (descriptor >= 0) close(descriptor);
}

Tcp Tcp::at_any_port(bool listens) {
  Tcp tcp(socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address = local_address(0);
  CHECK(bind(tcp.descriptor, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  CHECK(!listens || listen(tcp.descriptor, 16) == 0);
  return tcp;
}

Tcp Tcp::connected_to(int port) {
  Tcp tcp(socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address = local_address(port);
  CHECK(connect(tcp.descriptor, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  return tcp;
}

int Tcp::port() const {
  sockaddr_in address;
  socklen_t bytes = sizeof address;
  CHECK(getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &bytes) == 0);
  return ntohs(address.sin_port);
}

Tcp Tcp::accept() const { return Tcp(::accept(descriptor, nullptr, nullptr)); }

bool Tcp::is_readable() const {
  pollfd wish{descriptor, POLLIN, 0};
  return poll(&wish, 1, 0) > 0;
}

bool Tcp::write(std::string_view bytes) const {
  return bytes.empty() || send(descriptor, bytes.data(), bytes.size(), MSG_NOSIGNAL) ==
                              static_cast<ssize_t>(bytes.size());
}

std::optional<std::string> Tcp::read() const {
  if (!is_readable()) return "";
  char bytes[1 << 16];
  const ssize_t count = recv(descriptor, bytes, sizeof bytes, 0);
  if (count <= 0) return std::nullopt;
  return std::string(bytes, count);
}

Relay::Relay(Loopback& loopback, int rank)
    : thread_(&Relay::run, this, std::exchange(loopback.announced[rank].port, listener_.port())) {}

Relay::~Relay() { capture(); }

std::string Relay::capture() {
  if (!stops_.exchange(true)) thread_.join();
  return std::move(captured_);
}

void Relay::run(int port) {
  std::list<std::pair<Tcp, Tcp>> connections;
  while (!stops_) {
    const size_t before = captured_.size();
    if (cuts_.exchange(false)) connections.clear();
    if (listener_.is_readable())
      connections.emplace_back(listener_.accept(), Tcp::connected_to(port));
    connections.remove_if([&](const std::pair<Tcp, Tcp>& connection) {
      const auto& [caller, rank] = connection;
      const auto in = caller.read(), out = allowance > 0 ? rank.read() : "";
      if (!in || !out) return true;
      allowance -= out->size();
      captured_ += *out;
      return !rank.write(*in) || !caller.write(*out);
    });
    if (captured_.size() == before) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace horosign::testing

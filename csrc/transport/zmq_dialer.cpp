#include "transport/zmq_dialer.h"

#include <algorithm>
#include <cstring>

namespace horosign::zmq {
namespace {

constexpr char kMonitorEndpoint[] = "inproc://dialer";
// A rank listens before it tells its address, so a refusal is seldom passing. This much patience
// also keeps the port open until a peer with another secret has found that out for itself.
constexpr std::chrono::seconds kPatience{3};
constexpr int kFewestRefusals = 5;

}  // namespace

Dialer::Dialer(const Context& context, const std::optional<Keys>& keys, int64_t most_bytes)
    : socket_(context, kRouter), monitor_(context, kPair), has_keys_(keys) {
  if (keys) {
    socket_.set(kCurveServerkey, context.public_key(keys->server));
    socket_.set(kCurvePublickey, context.public_key(keys->client));
    socket_.set(kCurveSecretkey, keys->client);
  }
  // Reconnecting stays on: without it libzmq drops the unread messages of a broken connection.
  socket_.prepare_for_tcp(most_bytes);
  socket_.set(kRcvhwm, 0);        // Streams bounds what may come, in bytes.
  socket_.set(kHandshakeIvl, 0);  // The caller has a deadline.
  socket_.monitor(kMonitorEndpoint, kEventClosed | kEventDisconnected | kEventHandshakeSucceeded |
                                        kEventHandshakeFailedNoDetail | kEventHandshakeFailedAuth |
                                        kEventHandshakeFailedProtocol);
  monitor_.connect(kMonitorEndpoint);
}

// libzmq's thread would wait for ever with a report that nobody is there to take.
Dialer::~Dialer() { socket_.stop_monitor(); }

void Dialer::call(int peer, const Endpoint& endpoint, std::string_view job,
                  std::string_view greeting) {
  const std::string route = std::to_string(peer), url = "tcp://" + endpoint.text();
  if (!has_keys_) {
    socket_.set(kPlainUsername, "horosign");
    socket_.set(kPlainPassword, job);
  }
  socket_.set(kIpv6, endpoint.is_ipv6());
  socket_.set(kConnectRoutingId, route);
  socket_.connect(url);
  calls_[peer].endpoint = url;
  peers_[url] = peer;
  // It fails only if the call has been refused already, which the monitor reports.
  socket_.send({route, greeting});
}

void Dialer::hang_up(int peer) { socket_.disconnect(calls_.at(peer).endpoint); }

std::optional<std::pair<int, Part>> Dialer::receive() {
  std::vector<Part> parts = socket_.receive();
  if (parts.empty()) return std::nullopt;
  return std::pair(std::stoi(std::string(parts.front().view())), std::move(parts.back()));
}

void Dialer::refused(Call& call, Refusal refusal) {
  if (call.refusals++ == 0) call.first_refused = now();
  call.refusal = std::max(call.refusal, refusal);
}

std::vector<int> Dialer::take_broken() {
  std::vector<int> broken;
  for (std::vector<Part> report; !(report = monitor_.receive()).empty();) {
    uint16_t event;
    int32_t value;
    std::memcpy(&event, report[0].view().data(), sizeof event);
    std::memcpy(&value, report[0].view().data() + sizeof event, sizeof value);
    const int peer = peers_.at(std::string(report.at(1).view()));
    Call& call = calls_.at(peer);
    if (call.is_through) {
      if (event == kEventDisconnected) broken.push_back(peer);
    } else if (event == kEventHandshakeSucceeded) {
      call.is_through = true;
    } else if (event == kEventClosed) {
      refused(call, Refusal::Connection);
    } else if (event == kEventHandshakeFailedNoDetail) {
      refused(call, Refusal::HangUp);
    } else if (event == kEventHandshakeFailedAuth) {
      refused(call, Refusal::Credentials);
    } else if (event == kEventHandshakeFailedProtocol) {
      refused(call, value == kProtocolErrorZmtpMechanismMismatch ? Refusal::Mechanism
                                                                 : Refusal::Protocol);
    } else if (call.refusal < Refusal::HangUp) {
      // libzmq gives no reason when the answer is not even a greeting of ZeroMQ's.
      refused(call, Refusal::Protocol);
    }
  }
  return broken;
}

bool Dialer::is_hopeless(int peer) const {
  const Call& call = calls_.at(peer);
  // From Protocol on, libzmq does not call again.
  return !call.is_through && now() - call.first_refused > kPatience &&
         (call.refusals >= kFewestRefusals || call.refusal >= Refusal::Protocol);
}

const char* Dialer::obstacle(int peer) const {
  const Call& call = calls_.at(peer);
  if (call.is_through) {
    return "what listens there does not answer as that rank of this job; check that it still "
           "runs and is not frozen, and the address that it announces (HOROSIGN_INTERFACE or "
           "HOROSIGN_ADDRESS)";
  }
  switch (call.refusal) {
    case Refusal::None:
      return "nothing answers; check that it is not frozen, and that no firewall blocks that port";
    case Refusal::Connection:
      return "the connection is refused or has no route; check that it still runs, the address "
             "that it announces (HOROSIGN_INTERFACE or HOROSIGN_ADDRESS), and that no firewall "
             "blocks that port";
    case Refusal::HangUp:
      // CURVE's server says nothing to a client that does not know its key.
      return "it hangs up in the handshake, so the secrets differ, unless that port leads to "
             "another program; give all ranks the same HOROSIGN_SECRET";
    case Refusal::Protocol:
      return "another program answers there; check the address that it announces "
             "(HOROSIGN_INTERFACE or HOROSIGN_ADDRESS)";
    case Refusal::Mechanism:
      return has_keys_ ? "the secrets differ, as it has none; give all ranks the same "
                         "HOROSIGN_SECRET"
                       : "the secrets differ, as it has one and this rank has none; give all "
                         "ranks the same HOROSIGN_SECRET";
    default:
      return has_keys_ ? "the secrets differ; give all ranks the same HOROSIGN_SECRET"
                       : "a rank of another job listens there; check the address that it announces "
                         "(HOROSIGN_INTERFACE or HOROSIGN_ADDRESS)";
  }
}

}  // namespace horosign::zmq

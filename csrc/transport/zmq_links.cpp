#include "transport/zmq_links.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace horosign::zmq {
namespace {

struct FrameHeader {
  Frame::Kind kind;
  uint32_t sequence;
  uint64_t channel, tag;
};

// With room for what CURVE adds.
constexpr int64_t kMostFrameBytes = sizeof(FrameHeader) + kChunkBytes + 64;
// For a goodbye to come in on the other connection, once the one that goes out has closed.
constexpr std::chrono::seconds kGoodbyeTime{1};
constexpr std::chrono::seconds kProbeInterval{1};
constexpr size_t kMostGreetingsAtOnce = 1024, kMostPeersNamed = 8;
// For whatever else the process opens. It is a usual limit.
constexpr rlim_t kOtherDescriptors = 1024;

// The memory of a frame while libzmq has it.
struct Loan {
  Buffer buffer;
  std::atomic<uint64_t>& sent_bytes;
  // Written last and read first, since ThreadSanitizer cannot see the order that libzmq keeps.
  std::atomic<size_t> bytes{0};

  static void end(void*, void* hint) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(hint));
    const size_t bytes = loan->bytes;
    loan->sent_bytes += bytes;
  }
};

void allow_descriptors(rlim_t connections) {
  rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= connections + kOtherDescriptors) {
    return;
  }
  limit.rlim_cur = std::min(limit.rlim_max, connections + kOtherDescriptors);
  if (limit.rlim_cur >= 2 * connections && setrlimit(RLIMIT_NOFILE, &limit) == 0) return;
  throw std::runtime_error("this rank needs " + std::to_string(connections) +
                           " connections, too many for its limit of open files; raise `ulimit -n`");
}

}  // namespace

Links::Links(const std::string& library, const Endpoint& first, int last_port,
             const std::optional<Keys>& keys, Sink sink)
    : sink_(std::move(sink)),
      context_(library),
      listener_(context_, first, last_port, keys),
      dialer_(context_, keys, kMostFrameBytes) {}

std::string Links::greeting(int from, int to) const {
  return std::to_string(from) + " to " + std::to_string(to) + " in " + job_;
}

void Links::dial(std::string job, int rank, const std::vector<Endpoint>& endpoints) {
  const int size = static_cast<int>(endpoints.size());
  if (!job_.empty()) throw std::logic_error("a mesh connects only once");
  if (job.empty() || job.size() > UINT8_MAX) {
    throw std::invalid_argument("a job's id must have 1 to 255 bytes");
  }
  if (rank < 0 || rank >= size) throw std::invalid_argument("this rank is not among the peers");
  std::map<std::string, int> owners;
  for (int peer = 0; peer < size; ++peer) {
    const auto [owner, is_first] = owners.emplace(endpoints[peer].text(), peer);
    if (is_first) continue;
    throw std::invalid_argument("ranks " + std::to_string(owner->second) + " and " +
                                std::to_string(peer) + " both announce " + owner->first +
                                "; give each an address or a port of its own");
  }
  allow_descriptors(2 * (size - 1));
  job_ = std::move(job);
  rank_ = rank;
  for (const Endpoint& endpoint : endpoints) peers_.emplace_back().address = endpoint.text();
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank) dialer_.call(peer, endpoints[peer], job_, greeting(rank, peer));
  }
}

bool Links::is_settled() const {
  for (int rank = 0; rank < size(); ++rank) {
    const Peer& peer = peers_[rank];
    if (rank != rank_ && !peer.is_proven() && !peer.has_ended && !dialer_.is_hopeless(rank)) {
      return false;
    }
  }
  return true;
}

std::string Links::trouble() const {
  const std::string self = "rank " + std::to_string(rank_);
  const auto named = [&](int rank) {
    return "rank " + std::to_string(rank) + " at " + address(rank);
  };
  std::vector<std::string> troubles;
  for (int rank = 0; rank < size(); ++rank) {
    const Peer& peer = peers_[rank];
    if (rank == rank_ || peer.is_proven() || (peer.has_answered && peer.has_ended)) continue;
    troubles.push_back(peer.has_answered
                           ? named(rank) + " has not reached " + named(rank_) +
                                 "; check that address, and that no firewall blocks its port"
                           : self + " cannot reach " + named(rank) + ": " + dialer_.obstacle(rank));
  }
  for (const End& end : ends_) {
    if (peers_[end.peer].is_proven() || !peers_[end.peer].has_answered) continue;
    troubles.push_back("rank " + std::to_string(end.peer) + " is lost: " + end.cause);
  }
  std::string text;
  for (size_t i = 0; i < troubles.size(); ++i) {
    if (i == kMostPeersNamed)
      return text + "\nand " + std::to_string(troubles.size() - i) + " more";
    text += (i ? "\n" : "") + troubles[i];
  }
  return text;
}

uint64_t Links::send(int to, const Frame& frame) {
  Peer& peer = peers_.at(to);
  if (frame.body.size() > kChunkBytes) throw std::logic_error("a frame is too long");
  if (peer.has_ended || peer.unroutable_since || peer.route.empty()) return peer.queued_bytes;
  const FrameHeader header{frame.kind, peer.frames_sent++, frame.channel, frame.tag};
  const size_t bytes = sizeof header + frame.body.size();
  const Buffer buffer = pool_->take(bytes);
  char* data = reinterpret_cast<char*>(buffer.get());
  std::memcpy(data, &header, sizeof header);
  frame.body.copy(data + sizeof header, frame.body.size());
  peer.queued_bytes += bytes;
  Loan* loan = new Loan{buffer, peer.sent_bytes};
  loan->bytes = bytes;
  Part body(context_.api, data, bytes, Loan::end, loan);
  if (!listener_.socket.send(peer.route, std::move(body))) peer.unroutable_since = now();
  return peer.queued_bytes;
}

bool Links::has_sent(int to, uint64_t mark) const {
  return peers_.at(to).has_ended || peers_[to].sent_bytes >= mark;
}

size_t Links::next_chunk(int to) {
  Peer& peer = peers_.at(to);
  if (peer.has_ended || peer.unroutable_since) return 0;
  return peer.pacing.next_chunk(peer.queued_bytes, peer.sent_bytes, now());
}

void Links::receive(size_t most) {
  for (; most > 0; --most) {
    const auto message = dialer_.receive();
    if (!message) return;
    take(message->first, message->second.view());
  }
}

void Links::take(int from, std::string_view message) {
  Peer& peer = peers_.at(from);
  if (peer.has_ended) return;
  FrameHeader header;
  if (message.size() < sizeof header) return end_as_broken(from, "has carried a damaged message");
  std::memcpy(&header, message.data(), sizeof header);
  if (header.sequence != peer.frames_received++) {
    return end_as_broken(from, "has lost or repeated a message");
  }
  const Frame frame{header.kind, header.channel, header.tag, message.substr(sizeof header)};
  if (frame.kind == Frame::Kind::Welcome) {
    peer.has_answered = true;
  } else if (frame.kind == Frame::Kind::Goodbye) {
    tell_goodbye(from, "", false);
    const bool is_death = !frame.body.empty();
    const std::string why = is_death ? ", because " + std::string(frame.body) : " and left the job";
    end({from, is_death, "it has closed its port " + peer.address + why, frame.tag != 0});
  } else if (!sink_(from, frame)) {
    end_as_broken(from, "has carried a message that no rank sends");
  }
}

void Links::welcome(std::string_view route, std::string_view text) {
  const int from = std::atoi(std::string(text.substr(0, 9)).c_str());
  if (from < 0 || from >= size() || from == rank_) return;
  if (text != greeting(from, rank_) || !peers_[from].route.empty()) return;
  peers_[from].route = route;
  send(from, {Frame::Kind::Welcome});
}

// A reset that answers a frame shows only when the next is sent, and a rank that waits for the
// reply sends none. So another follows it. A repeated welcome means nothing to the peer.
void Links::probe() {
  if (now() - probed_at_ < kProbeInterval) return;
  probed_at_ = now();
  for (int rank = 0; rank < size(); ++rank) {
    Peer& peer = peers_[rank];
    if (peer.frames_probed == peer.frames_sent || peer.was_told_goodbye) continue;
    send(rank, {Frame::Kind::Welcome});
    peer.frames_probed = peer.frames_sent;
  }
}

void Links::tend() {
  if (job_.empty()) return;
  listener_.admit(job_);
  for (size_t i = 0; i < kMostGreetingsAtOnce; ++i) {
    const std::vector<Part> parts = listener_.socket.receive();
    if (parts.empty()) break;
    welcome(parts.front().view(), parts.back().view());
  }
  probe();
  std::vector<int> broken = dialer_.take_broken();
  for (int rank = 0; rank < size(); ++rank) {
    const Peer& peer = peers_[rank];
    if (peer.has_ended || !peer.unroutable_since) continue;
    if (now() - *peer.unroutable_since > kGoodbyeTime) broken.push_back(rank);
  }
  if (!broken.empty()) receive(SIZE_MAX);
  for (const int peer : broken) {
    end_as_broken(peer, "has broken, so its process has ended or the network has failed");
  }
}

void Links::tell_goodbye(int peer, const std::string& error, bool is_closing) {
  if (std::exchange(peers_[peer].was_told_goodbye, true)) return;
  // Its tag says whether this rank closes all its links, or only gives up this one.
  send(peer, {Frame::Kind::Goodbye, 0, is_closing, std::string_view(error).substr(0, kChunkBytes)});
}

void Links::end(End how) {
  peers_[how.peer].has_ended = true;
  ends_.push_back(how);
  dialer_.hang_up(how.peer);
}

void Links::end_as_broken(int peer, const std::string& what) {
  if (peers_[peer].has_ended) return;
  const std::string cause = "the connection to " + address(peer) + " " + what;
  // If it lives, it must not go on sending to a rank that no longer listens.
  tell_goodbye(peer, cause, false);
  end({peer, true, cause + "; check that host's log", false});
}

void Links::say_goodbye(const std::string& error) {
  for (int peer = 0; peer < size(); ++peer) tell_goodbye(peer, error, true);
}

bool Links::awaits_goodbyes() const {
  return std::any_of(peers_.begin(), peers_.end(),
                     [](const Peer& peer) { return peer.is_proven() && !peer.has_ended; });
}

}  // namespace horosign::zmq

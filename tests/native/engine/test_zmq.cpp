// The ZeroMQ transport over loopback. Under OVER_ZMQ=1 every Job of the other files runs on it too.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "kernels/cpu/paths.h"
#include "loopback.h"
#include "task.h"

namespace horosign::testing {
namespace {

using Ranks = std::vector<int>;

const zmq::Keys kKeys{std::string(32, 's'), std::string(32, 'c')};
// More than libzmq and the kernel hold together, and more than may come early.
constexpr size_t kLargeBytes = 40 << 20;

std::string noise(size_t bytes, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::string text;
  // An odd period, so that no two chunks are alike.
  while (text.size() < std::min<size_t>(bytes, 4099)) text += static_cast<char>(random());
  while (text.size() < bytes) text += text;
  text.resize(bytes);
  return text;
}

Message with(int peer, std::string& bytes) { return {peer, bytes.data(), bytes.size()}; }

template <typename Error, typename Action>
void check_throws(const std::string& part, Action action) {
  try {
    action();
  } catch (const Error& error) {
    return CHECK_THAT(contains(error.what(), part), error.what());
  }
  fail("nothing said: " + part);
}

std::string value_from(zmq::Mesh& mesh, int sender, const std::string& topic = "topic") {
  return mesh.receive(sender, topic, 60, [] {}).value();
}

// Afterwards `to` has seen all that `from` had handed to libzmq.
void check_link(const Loopback& net, int from, int to) {
  net.meshes[from]->send(to, "check", "still there");
  CHECK(value_from(*net.meshes[to], from, "check") == "still there");
}

void check_payload(const Loopback& net, uint64_t number, std::string sent) {
  const auto sender = net.channel(0, number), receiver = net.channel(1, number);
  std::string received(sent.size(), 0);
  const auto sending = sender->start({{with(1, sent)}, {}}, 1);
  const auto receiving = receiver->start({{}, {with(0, received)}}, 1);
  AWAIT(sending->done() && receiving->done());
  CHECK(received == sent);
}

void check_awkward_sizes(const Loopback& net) {
  const size_t sizes[] = {1,      zmq::kChunkBytes - 1, zmq::kChunkBytes, zmq::kChunkBytes + 1, 0,
                          9 << 20};
  const std::unique_ptr<Transport> ends[] = {net.channel(0, 1), net.channel(1, 1)};
  std::deque<std::string> sent[2], received[2];
  std::unique_ptr<Transfer> transfers[2];
  for (const int rank : {0, 1}) {
    Phase phase;
    for (const size_t bytes : sizes) {
      phase.sends.push_back(with(1 - rank, sent[rank].emplace_back(noise(bytes, bytes + rank))));
      phase.receives.push_back(with(1 - rank, received[rank].emplace_back(bytes, 0)));
    }
    transfers[rank] = ends[rank]->start(phase, 7);
    check_link(net, rank, 1 - rank);  // So some of rank 0's come early.
  }
  AWAIT(transfers[0]->done() && transfers[1]->done());
  CHECK(received[0] == sent[1] && received[1] == sent[0]);
  CHECK(ends[0]->traffic.bytes_sent == 3 * zmq::kChunkBytes + 1 + (9 << 20));
}

TEST(payloads_of_awkward_sizes_cross_both_ways_at_once) {
  check_awkward_sizes(Loopback(2).connect());
}

TEST(payloads_cross_with_a_secret_over_ipv6) {
  check_awkward_sizes(Loopback(2, kKeys, "0:0::1").connect());
}

TEST(a_stream_runs_ahead_of_its_grants_by_a_bounded_amount) {
  std::string first = "0123456789", second = "abcd", received(10, '-');
  size_t unsent = 14, unreceived = 10;
  zmq::Streams sender(6), receiver(6);
  sender.send(1, {first.data(), first.size(), &unsent});
  sender.send(2, {second.data(), second.size(), &unsent});
  CHECK(sender.take_chunk(4)->bytes == "0123" && sender.take_chunk(4)->bytes == "45");
  CHECK(!sender.take_chunk(4));
  sender.granted(2, 3);
  CHECK(sender.take_chunk(4)->bytes == "abc" && !sender.take_chunk(4));
  sender.granted(1, 10);
  CHECK(sender.take_chunk(9)->bytes == "6789" && sender.take_chunk(9)->bytes == "d");
  CHECK(unsent == 0 && sender.is_idle());

  CHECK(receiver.arrived(1, "0123") && receiver.arrived(1, "45") && !receiver.arrived(2, "a"));
  receiver.receive(1, {received.data(), 3, &unreceived});
  receiver.receive(1, {received.data() + 3, 7, &unreceived});
  CHECK(received == "012345----" && receiver.arrived(1, "6789") && receiver.arrived(2, "abcdef"));
  CHECK(received == first && unreceived == 0 && receiver.is_idle());
}

TEST(a_large_payload_waits_at_its_sender_and_holds_up_no_other) {
  Loopback net(2);
  net.connect();
  const auto sender = net.channel(0, 1), receiver = net.channel(1, 1);
  std::string large = noise(kLargeBytes, 1), small = noise(1 << 20, 2);
  std::string large_copy(large.size(), 0), small_copy(small.size(), 0);
  const auto large_send = sender->start({{with(1, large)}, {}}, 1);
  const auto small_send = sender->start({{with(1, small)}, {}}, 2);
  const auto small_receive = receiver->start({{}, {with(0, small_copy)}}, 2);
  AWAIT(small_send->done() && small_receive->done());
  CHECK(small_copy == small && !large_send->done());
  const auto large_receive = receiver->start({{}, {with(0, large_copy)}}, 1);
  AWAIT(large_send->done() && large_receive->done());
  CHECK(large_copy == large);
}

TEST(a_letter_overtakes_a_large_payload_on_a_slow_link) {
  Loopback net(2);
  Relay relay(net, 0);
  net.connect();
  relay.allowance = 0;
  const auto sender = net.channel(0, 1), receiver = net.channel(1, 1);
  std::string large(kLargeBytes, 1), copy(kLargeBytes, 0), ping = "ping", letter(4, 0);
  const auto receiving = receiver->start({{}, {with(0, copy)}}, 1);
  check_link(net, 1, 0);
  const auto sending = sender->start({{with(1, large)}, {}}, 1);
  for (int i = 0; i < 1000; ++i) CHECK(!sending->done());
  const auto pinging = sender->start({{with(1, ping)}, {}}, 0);
  relay.allowance = kLargeBytes / 2;
  const auto reading = receiver->start({{}, {with(kAnyPeer, letter)}}, 0);
  AWAIT(reading->done());
  CHECK(letter == ping && !receiving->done());
}

// ASan would see a later use of the memory.
TEST(the_memory_of_a_dropped_transfer_is_left_alone) {
  Loopback net(2);
  net.connect();
  const auto dropper = net.channel(0, 1), peer = net.channel(1, 1);
  {
    std::string out(kLargeBytes, 1), in(100, 0);
    CHECK(!dropper->start({{with(1, out)}, {with(1, in)}}, 1)->done());
  }
  std::string out(100, 2), in(kLargeBytes, 0);
  const auto transfer = peer->start({{with(0, out)}, {with(0, in)}}, 1);
  check_link(net, 1, 0);
  check_link(net, 0, 1);
  CHECK(!transfer->done());
  check_throws<std::logic_error>("closed channel",
                                 [&] { dropper->start({{with(1, out)}, {}}, 2); });
}

TEST(nothing_of_an_old_channel_reaches_a_new_one) {
  Loopback net(2);
  net.connect();
  const auto old = net.channel(0, 1);
  std::string stale = "stale", letter(5, 0);
  net.channel(1, 1).reset();
  for (const Tag tag : {0, 1}) {
    const auto sending = old->start({{with(1, stale)}, {}}, tag);
    AWAIT(sending->done());
  }
  check_payload(net, 2, "fresh");
  CHECK(!net.channel(1, 3)->start({{}, {with(kAnyPeer, letter)}}, 0)->done());
  for (const int rank : {0, 1}) {
    check_throws<std::invalid_argument>("channel 1 has been used", [&] { net.channel(rank, 1); });
  }
}

// Each of `ranks` runs `program` on an engine among `members`. Returns their faults.
std::vector<std::optional<Abort>> run_engines(const Loopback& net, uint64_t number,
                                              const Ranks& members, const Ranks& ranks,
                                              const std::function<void(const Rank&)>& program,
                                              double timeout_seconds = 60) {
  Job job(static_cast<int>(members.size()));
  std::vector<std::optional<Abort>> faults(ranks.size());
  std::vector<std::thread> threads;
  for (size_t i = 0; i < ranks.size(); ++i) {
    threads.emplace_back([&, i] {
      zmq::Mesh& mesh = *net.meshes[members[ranks[i]]];
      Settings& settings = job.settings[ranks[i]];
      settings.timeout_seconds = timeout_seconds;
      for (const int member : members) settings.addresses.push_back(mesh.address(member));
      Engine engine(settings, mesh.channel(number, members), cpu::portable_kernels(), nullptr);
      program({settings.rank, settings.size(), engine, *job.gpus[settings.rank]});
      engine.close([] {});
      faults[i] = engine.fault();
    });
  }
  for (std::thread& thread : threads) thread.join();
  return faults;
}

Task sum_on_cpu() {
  Task task;
  task.on_gpu = false;
  return task;
}

void wait_for_a_sum(const Rank& rank) { rank.wait(*Started(rank, sum_on_cpu()).operation); }

void check_faults(const std::vector<std::optional<Abort>>& faults, Failure failure,
                  const std::string& part) {
  for (const std::optional<Abort>& fault : faults) {
    CHECK_THAT(fault.value().failure == failure && contains(fault->error, part), fault->error);
  }
}

TEST(a_death_is_named_on_every_rank_and_the_others_go_on) {
  for (const int victim : {0, 2}) {
    Loopback net(3);
    net.connect();
    Ranks others{0, 1, 2};
    others.erase(others.begin() + victim);
    const auto wait_and_kill = [&](const Rank& rank) {
      const Started started(rank, sum_on_cpu());
      if (rank.rank == 1) net.meshes[victim].reset();
      rank.wait(*started.operation);
    };
    check_faults(run_engines(net, 1, {0, 1, 2}, others, wait_and_kill), Failure::RankDied,
                 "rank " + std::to_string(victim) + " on node is lost: the connection to " +
                     net.announced[victim].text() + " has broken");
    for (const int rank : others) AWAIT(net.meshes[rank]->dead() == Ranks{victim});
    const auto sum = [](const Rank& rank) { Started(rank, sum_on_cpu()).check(); };
    for (const auto& fault : run_engines(net, 2, others, {0, 1}, sum)) CHECK(!fault);
  }
}

TEST(a_silent_rank_is_named_with_its_address_and_is_not_dead) {
  Loopback net(2);
  net.connect();
  check_faults(run_engines(net, 1, {0, 1}, {0}, wait_for_a_sum, 0.3), Failure::RankLost,
               "rank 1 on node does not answer: its engine at " + net.announced[1].text());
  CHECK(net.meshes[0]->dead().empty());
}

TEST(a_revoked_channel_fails_its_engines) {
  Loopback net(3);
  net.connect();
  net.meshes[2]->revoke(1, "rank 2 starts over");
  check_faults(run_engines(net, 1, {0, 1, 2}, {0, 1}, wait_for_a_sum), Failure::RankDied,
               "rank 2 starts over");
}

TEST(a_connection_that_breaks_is_never_taken_up_again) {
  Loopback net(2);
  Relay relay(net, 0);
  net.connect();
  relay.allowance = 1 << 20;
  const auto sender = net.channel(0, 1), receiver = net.channel(1, 1);
  std::string sent(kLargeBytes, 1), received(kLargeBytes, 0);
  const auto sending = sender->start({{with(1, sent)}, {}}, 1);
  const auto receiving = receiver->start({{}, {with(0, received)}}, 1);
  AWAIT(relay.allowance <= 0);
  relay.cut();
  AWAIT(net.meshes[1]->dead() == Ranks{0} && net.meshes[0]->dead() == Ranks{1});
  relay.allowance = INT64_MAX;
  for (Transfer* transfer : {sending.get(), receiving.get()}) {
    check_throws<LinkError>(net.announced[0].text() + " has broken", [&] { transfer->done(); });
  }
}

TEST(last_values_arrive_and_only_a_goodbye_with_an_error_is_a_death) {
  Loopback net(3);
  net.connect();
  for (const int rank : {1, 2}) {
    for (int i = 0; i < 50; ++i) net.meshes[rank]->send(0, "topic", noise(100'000, i));
    net.meshes[rank]->close(rank == 2 ? "it raised KeyError" : "");
    net.meshes[rank].reset();
    for (int i = 0; i < 50; ++i) CHECK(value_from(*net.meshes[0], rank) == noise(100'000, i));
  }
  check_throws<LinkError>("and left the job", [&] { value_from(*net.meshes[0], 1); });
  check_throws<LinkError>("because it raised KeyError", [&] { value_from(*net.meshes[0], 2); });
  CHECK(net.meshes[0]->dead() == Ranks{2});
  check_faults(run_engines(net, 1, {1, 0}, {1}, wait_for_a_sum), Failure::RankDied,
               "rank 0 on node is lost: it has closed its port");
}

TEST(a_forked_child_neither_uses_the_links_nor_keeps_them_open) {
  Loopback net(2);
  net.connect();
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    check_throws<std::runtime_error>("forked child", [&] { net.meshes[0]->send(1, "", ""); });
    net.meshes[0]->close("");
    net.meshes.clear();
    raise(SIGSTOP);
  }
  int status = 0;
  CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
  check_link(net, 0, 1);
  net.meshes[0].reset();
  const auto hears = [&] { return net.meshes[1]->dead() == Ranks{0}; };
  for (int i = 0; i < 60'000 && !hears(); ++i) usleep(1000);
  const bool has_heard = hears();
  CHECK(kill(child, SIGKILL) == 0 && has_heard);
}

TEST(only_a_secret_keeps_payloads_and_values_off_the_wire) {
  for (const MaybeKeys& keys : {MaybeKeys{}, MaybeKeys{kKeys}}) {
    Loopback net(2, keys);
    Relay relay(net, 0);
    check_link(net.connect(), 0, 1);
    check_payload(net, 1, "the weights of a model");
    const std::string capture = relay.capture();
    for (const char* text : {"still there", "the weights of a model"}) {
      CHECK_THAT(contains(capture, text) == !keys, text);
    }
  }
}

// Rank 0 connects to a rank 1 that `spoil` has changed, and each that tries says `cause`.
std::thread refused_start(const MaybeKeys& keys, std::string cause, double seconds,
                          std::function<void(Loopback&)> spoil) {
  return std::thread([=] {
    Loopback net(2, keys);
    spoil(net);
    const std::vector<std::string> errors = net.try_to_connect(seconds);
    for (const int rank : {0, 1}) {
      const std::string start = "rank " + std::to_string(rank) + " cannot reach rank " +
                                std::to_string(1 - rank) + " at " + net.announced[1 - rank].text();
      CHECK_THAT(
          !net.meshes[rank] || (contains(errors[rank], start) && contains(errors[rank], cause)),
          cause + ", but " + errors[rank]);
    }
  });
}

// Side by side, since a refusal is believed only after some seconds. None waits for its timeout.
TEST(a_start_that_fails_names_the_rank_its_address_and_the_cause) {
  constexpr double kNever = 3600;
  const Tcp shut = Tcp::at_any_port(false), mute = Tcp::at_any_port(true);
  const auto at = [](const Tcp& tcp) {
    return [port = tcp.port()](Loopback& net) {
      net.meshes[1].reset();
      net.announced[1].port = port;
    };
  };
  const auto keyed = [](MaybeKeys keys) {
    return [keys](Loopback& net) {
      net.meshes[1] = listening_mesh(keys);
      net.announced[1].port = net.meshes[1]->port();
    };
  };
  const auto of_another_job = [](Loopback& net) { net.jobs[1] = "that job"; };
  const std::string other(32, 'o');
  libzmq();
  std::thread starts[] = {
      refused_start({}, "the connection is refused", kNever, at(shut)),
      refused_start({}, "nothing answers", 1, at(mute)),
      refused_start({}, "a rank of another job", kNever, of_another_job),
      refused_start(kKeys, "does not answer as that rank of this job", 3, of_another_job),
      refused_start(kKeys, "the secrets differ", kNever, keyed({})),
      refused_start(kKeys, "the secrets differ", kNever, keyed(zmq::Keys{other, other})),
      // CURVE itself would admit this one, which knows the server's key.
      refused_start(kKeys, "the secrets differ", kNever, keyed(zmq::Keys{kKeys.server, other})),
  };
  for (std::thread& start : starts) start.join();
}

TEST(a_rank_that_cannot_be_called_learns_why_from_its_caller) {
  const Tcp shut = Tcp::at_any_port(false);
  Loopback net(2);
  net.announced[1].port = shut.port();
  for (const std::string& error : net.try_to_connect(60)) {
    CHECK_THAT(contains(error, "rank 0 cannot reach rank 1 at " + net.announced[1].text()), error);
  }
}

TEST(a_start_can_be_interrupted) {
  const Loopback net(2);
  check_throws<std::domain_error>("Ctrl-C", [&] {
    net.meshes[0]->connect("job", 0, net.announced, 3600,
                           [] { throw std::domain_error("Ctrl-C"); });
  });
}

TEST(a_mesh_keeps_to_its_ports_and_refuses_bad_arguments) {
  const auto mesh = listening_mesh();
  const int port = mesh->port();
  const auto listen = [](zmq::Endpoint first, int last_port, const MaybeKeys& keys = {}) {
    return zmq::Mesh::listen(libzmq(), first, last_port, keys);
  };
  CHECK(listen({"127.0.0.1", port}, UINT16_MAX)->port() > port);
  check_throws<std::runtime_error>("no port is free", [&] { listen({"127.0.0.1", port}, port); });
  using Bad = std::invalid_argument;
  check_throws<Bad>("not a range", [&] { listen({"127.0.0.1", port}, port - 1); });
  check_throws<Bad>("not a numeric", [&] { listening_mesh({}, "localhost"); });
  check_throws<Bad>("32 bytes", [&] { listening_mesh(zmq::Keys{"short", kKeys.client}); });
  check_throws<Bad>("not been connected", [&] { mesh->send(0, "", ""); });
  const zmq::Endpoint own{"127.0.0.1", port};
  check_throws<Bad>("both announce", [&] { mesh->connect("job", 0, {own, own}, 1, [] {}); });
  check_throws<Bad>("1 to 255", [&] { mesh->connect("", 0, {own}, 1, [] {}); });
  mesh->connect("job", 0, {own}, 1, [] {});
  check_throws<Bad>("too long", [&] { mesh->send(0, "", std::string(1 << 20, 0)); });
  check_throws<Bad>("must differ", [&] { mesh->channel(1, {0, 0}); });
  mesh->send(0, "topic", "to itself");
  CHECK(!mesh->receive(0, "another", 0, [] {}) && value_from(*mesh, 0) == "to itself");
}

// How ZeroMQ's protocol begins, from RFC 23 and 24.
std::string zmtp_greeting(std::string mechanism) {
  mechanism.resize(52);
  return "\xFF" + std::string(8, 0) + "\x7F\x03\x01" + mechanism;
}

std::string zmtp_command(const std::string& name, const std::string& body) {
  return std::string{4, static_cast<char>(1 + name.size() + body.size()),
                     static_cast<char>(name.size())} +
         name + body;
}

TEST(strangers_at_a_port_are_hung_up_on_and_disturb_nothing) {
  Loopback net(2);
  const int port = net.meshes[1]->port();
  std::vector<Tcp> idle;
  for (int i = 0; i < 20; ++i) idle.push_back(Tcp::connected_to(port));
  net.connect();
  const std::string type = "\x0BSocket-Type" + std::string(3, 0) + "\x06" + "DEALER";
  const std::string oversized = std::string{6, 0, 0, 0, 0, 0x40, 0, 0, 0};
  const std::string openings[] = {
      noise(4096, 1),
      "\xFF" + std::string(8, 0) + "\x7F\x01\x05" + std::string(2, 0),  // Too old for a handshake.
      zmtp_greeting("NULL") + zmtp_command("READY", type),
      zmtp_greeting("PLAIN") + oversized,
      zmtp_greeting("PLAIN") + noise(4096, 2),
      zmtp_greeting("PLAIN") + zmtp_command("HELLO", "\x01u\x08that job") +
          zmtp_command("INITIATE", type),
  };
  std::string endless_parts;
  for (int i = 0; i < 100; ++i) endless_parts += "\x01\x64" + std::string(100, 'x');
  for (const std::string& opening : openings) {
    const Tcp stranger = Tcp::connected_to(port);
    stranger.write(opening);
    AWAIT(!stranger.write(endless_parts));
  }
  check_awkward_sizes(net);
  CHECK(net.meshes[0]->dead().empty() && net.meshes[1]->dead().empty());
}

TEST(a_second_process_that_claims_a_rank_gets_nothing_in_or_out) {
  Loopback net(2);
  net.connect();
  const auto twin = listening_mesh();
  check_throws<LinkError>("cannot reach rank 1", [&] {
    twin->connect(net.jobs[0], 0, {{"127.0.0.1", twin->port()}, net.announced[1]}, 0.3, [] {});
  });
  check_link(net, 1, 0);
  check_link(net, 0, 1);
}

TEST(a_world_of_one_needs_no_library) {
  Job job(1);
  Engine engine(job.settings[0], std::make_unique<NoPeers>(), cpu::portable_kernels(), job.nccl[0]);
  const Rank rank{0, 1, engine, *job.gpus[0]};
  std::mt19937_64 random(0);
  for (int i = 0; i < 40; ++i) Started(rank, Task::random(random, 1, i)).check();
  engine.close([] {});
  CHECK(!engine.fault());
}

}  // namespace
}  // namespace horosign::testing

// The decoder of control messages, and the mailbox under it, on damaged input.
#include <cmath>
#include <fstream>
#include <random>

#include "check.h"
#include "engine/messages.h"
#include "fake_network.h"
#include "transport/mailbox.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace horosign::testing {
namespace {

const RankSet kRanks({0, 2, 77});

// One of each type, in the order of the variant.
std::vector<Request> every_request() {
  const Reducing how{Op::Product, 0.1, NAN};
  const std::string report("a\0b", 3);
  std::vector<Request> requests;
  for (const Request::Details& details : std::vector<Request::Details>{
           AllreduceRequest{how}, MajorityVoteRequest{Exchange::Sharded, true, INT64_MAX, 1},
           AllgatherRequest{how}, BroadcastRequest{INT32_MIN}, AlltoallRequest{{0, INT64_MIN, 300}},
           ReducescatterRequest{how}, BarrierRequest{report}, JoinRequest{},
           CastRequest{300, Exchange::Sharded, false, true, report},
           BallotRequest{300, Exchange::Sharded, 5, 2.5, 3, report}, VerdictRequest{},
           FlushRequest{}, WithdrawalRequest{}, MeanRequest{Exchange::Sharded, true}}) {
    CHECK(details.index() == requests.size());
    requests.emplace_back().details = details;
  }
  CHECK(requests.size() == std::variant_size_v<Request::Details>);
  Request& first = requests.front();
  first.id = ~uint64_t{0};
  first.members = kRanks;
  first.name = "fc.weight";
  first.tensors = {{DType::Bool, {3, INT64_MAX}}, {DType::Float16, {}}};
  first.placement = Placement::GpuWithNcclTaken;
  first.quiet = true;
  return requests;
}

std::vector<Outcome> every_outcome() {
  const std::vector<Report> reports{{"report", kRanks}, {}};
  std::vector<Outcome> outcomes;
  for (const Outcome::Details& details : std::vector<Outcome::Details>{
           PlainOutcome{}, FailedOutcome{Failure::RankDied, "why"}, RowsOutcome{{1, -1}},
           ReportsOutcome{reports}, JoinOutcome{77}, DiscardedOutcome{},
           VerdictOutcome{300, Exchange::Sharded, reports, 9, {0, 4}}, NoVerdictOutcome{},
           FlushOutcome{{0, 4}}}) {
    CHECK(details.index() == outcomes.size());
    outcomes.push_back({7, details});
  }
  CHECK(outcomes.size() == std::variant_size_v<Outcome::Details>);
  return outcomes;
}

std::vector<std::string> valid_messages() {
  return {encode(Submit{every_request()}),
          encode(Decide{{{300, kRanks, every_outcome(), Placement::Gpu}, {}}}),
          encode(Ping{}),
          encode(Pong{1.5, 300}),
          encode(Abort{Failure::Other, "it broke"}),
          encode(Trace{{{"name", "wait", -5, 1 << 30}}}),
          encode(Notice{"stalled"}),
          encode(Farewell{Stage::Closed})};
}

bool is_refused(const std::string& bytes) {
  try {
    decode(bytes);
  } catch (const std::runtime_error& error) {
    return contains(error.what(), "damaged");
  }
  return false;
}

// Also seeds libFuzzer, if CORPUS names a folder.
TEST(every_message_survives_the_wire_and_no_part_of_one_is_taken_for_it) {
  int number = 0;
  for (const std::string& bytes : valid_messages()) {
    CHECK(encode(decode(bytes)) == bytes);
    CHECK(is_refused(bytes + '\0'));
    for (size_t size = 0; size < bytes.size(); ++size) CHECK(is_refused(bytes.substr(0, size)));
    if (const char* folder = std::getenv("CORPUS")) {
      std::ofstream(folder + ("/" + std::to_string(++number)), std::ios::binary) << bytes;
    }
  }
  const std::vector<Request> requests = std::get<Submit>(decode(valid_messages()[0])).requests;
  const Request& first = requests.at(0);
  CHECK(first.id == ~uint64_t{0} && first.reducing()->prescale == 0.1);
  CHECK(first.members.list() == std::vector<int>({0, 2, 77}));
  CHECK(first.tensors.at(0).shape.at(1) == INT64_MAX);
  CHECK(std::get<BroadcastRequest>(requests.at(3).details).root == INT32_MIN);
  CHECK(std::get<AlltoallRequest>(requests.at(4).details).splits.at(1) == INT64_MIN);
  CHECK(requests.at(6).report()->size() == 3);
}

TEST(a_type_past_the_last_is_refused) {
  // Each ends in the index of a type with no fields.
  std::string request = encode(Submit{{every_request().back()}});
  std::string outcome = encode(Decide{{{0, {}, {Outcome{}}}}});
  request.back() = std::variant_size_v<Request::Details>;
  outcome.back() = std::variant_size_v<Outcome::Details>;
  CHECK(is_refused(request) && is_refused(outcome));
  CHECK(is_refused(std::string(1, std::variant_size_v<Control>)));
}

// A step sends one of each for every bucket, so they must stay small beside a ballot.
TEST(a_request_and_an_outcome_carry_only_the_fields_of_their_type) {
  const auto request_bytes = [](Request::Details details) {
    Request request;
    request.details = std::move(details);
    return encode(Submit{{request}}).size() - encode(Submit{}).size();
  };
  const auto outcome_bytes = [](Outcome::Details details) {
    return encode(Decide{{{0, {}, {{1, details}}}}}).size() - encode(Decide{{Launch{}}}).size();
  };
  CHECK(request_bytes(BarrierRequest{}) == 10 && request_bytes(CastRequest{}) == 13);
  CHECK(outcome_bytes(PlainOutcome{}) == 2 && outcome_bytes(ReportsOutcome{}) == 3);
  CHECK(outcome_bytes(VerdictOutcome{}) == 7);
}

TEST(the_decoder_survives_mutated_messages) {
  const std::vector<std::string> valid = valid_messages();
  std::mt19937_64 random(setting("SEED", 0));
  const long mutations = setting("MUTATIONS", 20000);
  long refused = 0;
  for (long i = 0; i < mutations; ++i) {
    std::string bytes = valid[random() % 3 ? random() % 2 : random() % valid.size()];
    for (int edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
      const size_t at = random() % bytes.size();
      const std::string& other = valid[random() % valid.size()];
      switch (random() % 5) {
        case 0:
          bytes[at] ^= 1 << random() % 8;
          break;
        case 1:
          bytes[at] = "\x00\x01\x7F\x80\xFF"[random() % 5];
          break;
        case 2:
          bytes.insert(at, 1 + random() % 10, random() % 2 ? '\xFF' : '\x80');
          break;
        case 3:
          bytes.erase(at, 1 + random() % 4);
          break;
        default:
          bytes.replace(at, random() % 20, other, random() % other.size(), random() % 20);
      }
    }
    // With no spare capacity, so that ASan sees a read past the end.
    const std::vector<uint8_t> exact(bytes.begin(), bytes.end());
    LLVMFuzzerTestOneInput(exact.data(), exact.size());
    refused += is_refused(bytes);
  }
  CHECK(refused > mutations / 2 && refused < mutations - mutations / 50);
}

TEST(long_letters_from_several_ranks_arrive_whole_and_in_order) {
  FakeNetwork network(3);
  const std::unique_ptr<Transport> ends[] = {network.transport(0), network.transport(1),
                                             network.transport(2)};
  Mailbox boxes[] = {{*ends[0], 0, 3}, {*ends[1], 1, 3}, {*ends[2], 2, 3}};
  const std::vector<size_t> sizes{0, 1, 3959, 3960, 3961, 7920, 100000};
  for (const size_t size : sizes) {
    for (int from = 0; from < 3; ++from) boxes[from].send(0, std::string(size, 'a' + from));
  }
  size_t next[3] = {};
  for (size_t left = 3 * sizes.size(); left > 0; --left) {
    std::optional<Mailbox::Letter> letter;
    AWAIT((letter = boxes[0].receive()).has_value());
    CHECK(letter->text == std::string(sizes.at(next[letter->from]++), 'a' + letter->from));
  }
}

TEST(a_frame_with_a_false_sender_or_length_is_refused) {
  for (std::string frame : {std::string("\x02\0\0\0\0\0\1\0", 8), std::string(8, '\xFF'),
                            std::string("\x01\0\0\0\xFF\xFF\1\0", 8)}) {
    FakeNetwork network(2);
    const auto receiver = network.transport(0), sender = network.transport(1);
    sender->start({{{0, frame.data(), frame.size()}}, {}}, 0);
    Mailbox box(*receiver, 0, 2);
    try {
      AWAIT(box.receive().has_value());
      fail("The frame was accepted.");
    } catch (const std::runtime_error& error) {
      CHECK(contains(error.what(), "damaged"));
    }
  }
}

}  // namespace
}  // namespace horosign::testing

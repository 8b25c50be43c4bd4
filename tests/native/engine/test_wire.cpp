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

std::vector<std::string> valid_messages() {
  const RankSet ranks({0, 2, 77});
  Request request;
  request.id = ~uint64_t{0};
  request.kind = Kind::Flush;
  request.members = ranks;
  request.name = "fc.weight";
  request.tensors = {{DType::Bool, {3, INT64_MAX}}, {DType::Float16, {}}};
  request.prescale = 0.1;
  request.postscale = NAN;
  request.root = INT32_MIN;
  request.splits = {0, INT64_MIN, 300};
  request.note = std::string("a\0b", 3);
  const Outcome outcome{7, Failure::RankLost, "why", {{"note", ranks}, {}}, {1, -1}, 9};
  return {encode(Submit{{request, Request{}}}),
          encode(Decide{{{300, ranks, {outcome, Outcome{}}}, {}}}),
          encode(Ping{}),
          encode(Pong{1.5}),
          encode(Abort{Failure::Other, "it broke"}),
          encode(Trace{{{"name", "wait", -5, 1 << 30}}}),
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
  const Request request = std::get<Submit>(decode(valid_messages()[0])).requests.at(0);
  CHECK(request.id == ~uint64_t{0} && request.root == INT32_MIN && request.prescale == 0.1);
  CHECK(request.splits.at(1) == INT64_MIN && request.tensors.at(0).shape.at(1) == INT64_MAX);
  CHECK(request.members.list() == std::vector<int>({0, 2, 77}) && request.note.size() == 3);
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

#include "collectives/vote.h"

#include <algorithm>

namespace horosign {
namespace {

std::vector<Word*> planes_of(Bits bits) {
  if (bits.nonzero) return {bits.negative, bits.nonzero};
  return {bits.negative};
}

void tally_after_first_round(Program& program, const Vote& vote, std::vector<Bits> ballots,
                             int64_t first, int64_t words) {
  if (words == 0) return;
  program.after(0, [&program, vote, ballots = std::move(ballots), first, words] {
    const Tally tally{ballots.data(), static_cast<int>(ballots.size()),
                      words,          vote.verdict.from(first),
                      vote.carries,   vote.carry,
                      vote.next_carry};
    program.lane().kernels.tally(tally, program.lane().stream);
  });
}

void builtin_allgather(Program& program, Builtins& builtins, const Vote& vote) {
  const size_t plane_bytes = planes_bytes(vote.words, false);
  const int64_t words = vote.words * program.size();
  const Bits all =
      planes_at(program.scratch(planes_bytes(words, vote.abstain)), words, vote.abstain);
  program.builtin(0, [&builtins, vote, all, plane_bytes] {
    builtins.allgather(vote.ballot.negative, all.negative, plane_bytes);
    if (vote.abstain) builtins.allgather(vote.ballot.nonzero, all.nonzero, plane_bytes);
  });
  std::vector<Bits> ballots;
  for (int i = 0; i < program.size(); ++i) ballots.push_back(all.from(i * vote.words));
  tally_after_first_round(program, vote, std::move(ballots), 0, vote.words);
}

}  // namespace

void exchange_ballots(Program& program, const Vote& vote, const std::vector<int>& voters) {
  if (vote.words == 0) return;
  const bool sharded = vote.exchange == Exchange::Sharded;
  if (Builtins* builtins = program.builtins(); builtins && !sharded &&
                                               static_cast<int>(voters.size()) == program.size() &&
                                               builtins->gathers(planes_bytes(vote.words, false))) {
    return builtin_allgather(program, *builtins, vote);
  }
  const int me = program.position();
  const Parts shards = Parts::even(vote.words, program.size());
  const auto first = [&](int position) { return sharded ? shards.first(position) : 0; };
  const auto count = [&](int position) { return sharded ? shards.count(position) : vote.words; };

  if (std::find(voters.begin(), voters.end(), me) != voters.end()) {
    for (const int peer : program.peers()) {
      for (Word* plane : planes_of(vote.ballot.from(first(peer)))) {
        program.send(0, peer, plane, count(peer) * sizeof(Word));
      }
    }
  }

  // The verdict's memory is idle until the tally, so ballots land there while it has room: in the
  // very words that the tally writes, which it allows, and in the words before and after those.
  const int64_t words = count(me);
  std::vector<int64_t> room{first(me)};
  if (words > 0) {
    for (int64_t at = first(me) - words; at >= 0; at -= words) room.push_back(at);
    for (int64_t at = first(me) + words; at + words <= vote.words; at += words) room.push_back(at);
  }
  std::vector<Bits> ballots;
  for (const int voter : voters) {
    if (voter == me) {
      ballots.push_back(vote.ballot.from(first(me)));
      continue;
    }
    Bits landing;
    if (room.empty()) {
      landing = planes_at(program.scratch(planes_bytes(words, vote.abstain)), words, vote.abstain);
    } else {
      landing = vote.verdict.from(room.back());
      if (!vote.abstain) landing.nonzero = nullptr;
      room.pop_back();
    }
    for (Word* plane : planes_of(landing)) program.receive(0, voter, plane, words * sizeof(Word));
    ballots.push_back(landing);
  }
  tally_after_first_round(program, vote, std::move(ballots), first(me), words);

  if (!sharded) return;
  for (Word* plane : planes_of(vote.verdict)) {
    share_parts(program, 1, plane, shards.times(sizeof(Word)));
  }
}

}  // namespace horosign

// The two exchanges that turn each rank's ballot into the same verdict on all of them.
#pragma once

#include "collectives/program.h"

namespace horosign {

enum class Exchange : uint8_t {
  // One phase: every ballot goes to every rank, which tallies all of them. N-1 ballots are sent.
  Allgather,
  // Two phases: each rank tallies one shard, Parts::even of the words, and shares its verdict.
  // (N-1)/N of a ballot and of a verdict are sent.
  Sharded,
};

struct Vote {
  Exchange exchange;
  int64_t words;
  bool abstain;  // Whether ballots are two-bit.
  Bits ballot;   // Unused on a rank that is not a voter.
  Bits verdict;  // Also takes in ballots on their way to the tally.
  // The carry of the words that this rank tallies, as in Tally.
  bool carries = false;
  const Word* carry = nullptr;
  Word* next_carry = nullptr;
};

constexpr bool verdict_can_be_zero(int voters, bool abstain, bool carries) {
  return !carries && (abstain || voters % 2 == 0);
}

// Every position gets the verdict of those in `voters`. Work added after phase 1 can use it.
void exchange_ballots(Program& program, const Vote& vote, const std::vector<int>& voters);

// Planes of `words` words each, one after the other from `memory` on.
inline Bits planes_at(std::byte* memory, int64_t words, bool two_bit) {
  Word* first = reinterpret_cast<Word*>(memory);
  return {first, two_bit ? first + words : nullptr};
}

constexpr size_t planes_bytes(int64_t words, bool two_bit) {
  return words * sizeof(Word) * (two_bit ? 2 : 1);
}

}  // namespace horosign

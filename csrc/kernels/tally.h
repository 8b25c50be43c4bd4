// The tally of one word, or of one vector of words: the only copy, for every CPU path and for CUDA.
#pragma once

#include "kernels/formats.h"

namespace horosign {

// A counter for each bit position of `W`. Plane p holds bit p of every counter, so one logical
// operation advances them all. The number of planes is fixed so that they stay in registers.
template <class W, int kPlanes>
struct Counters {
  W plane[kPlanes] = {};

  // A full adder takes two bits at the price of little more than one.
  HOROSIGN_INLINE void add(W a, W b) {
    const W either = a ^ b;
    W carry = (a & b) | (either & plane[0]);
    plane[0] ^= either;
    HOROSIGN_UNROLL
    for (int p = 1; p < kPlanes; ++p) {
      const W next = plane[p] & carry;
      plane[p] ^= carry;
      carry = next;
    }
  }

  HOROSIGN_INLINE W at_least(int number) const {
    W result = ~W{};
    HOROSIGN_UNROLL
    for (int p = 0; p < kPlanes; ++p) {
      result = number >> p & 1 ? result & plane[p] : result | plane[p];
    }
    return result;
  }

  HOROSIGN_INLINE void subtract(int number, W where) {
    W borrow{};
    HOROSIGN_UNROLL
    for (int p = 0; p < kPlanes; ++p) {
      const W bit = number >> p & 1 ? where : W{};
      const W next = (~plane[p] & (bit | borrow)) | (bit & borrow);
      plane[p] ^= bit ^ borrow;
      borrow = next;
    }
  }
};

// Calls `visit` with a number of planes that can count to twice the voters.
template <class Visitor>
void with_planes(int voters, Visitor visit) {
  static_assert(2 * kMaxVoters < 1 << 17);
  check_voters(voters);
  if (2 * voters < 1 << 5) return visit(Constant<5>{});
  if (2 * voters < 1 << 9) return visit(Constant<9>{});
  visit(Constant<17>{});
}

template <class W>
HOROSIGN_INLINE W load_words(const Word* from) {
  if constexpr (sizeof(W) == sizeof(Word)) {
    return *from;  // A GPU would do the memcpy below a byte at a time.
  } else {
    W words;
    memcpy(&words, from, sizeof words);
    return words;
  }
}

template <class W>
HOROSIGN_INLINE void store_words(Word* to, W words) {
  if constexpr (sizeof(W) == sizeof(Word)) {
    *to = words;
  } else {
    memcpy(to, &words, sizeof words);
  }
}

// Tallies the words from `w` that fill a `W`. It reads all of them before it writes any, so the
// verdict may replace a ballot.
template <class W, int kPlanes>
HOROSIGN_INLINE void tally_words(const Tally& t, int64_t w) {
  const Bits* ballots = t.ballots;
  const int voters = t.voters;
  Counters<W, kPlanes> counters;

  // Adds the votes for -1, or with all bits of `flip` set the votes for +1.
  const auto add_ballots = [&](W flip) {
    int v = 0;
    for (; v + 1 < voters; v += 2) {
      counters.add(load_words<W>(ballots[v].negative + w) ^ flip,
                   load_words<W>(ballots[v + 1].negative + w) ^ flip);
    }
    if (v < voters) counters.add(load_words<W>(ballots[v].negative + w) ^ flip, W{});
  };

  if (t.carries) {
    HOROSIGN_UNROLL
    for (int p = 0; p < kPlanes; ++p) {
      if (1 << p < voters) counters.plane[p] = load_words<W>(t.carry + p * t.words + w);
    }
    add_ballots(~W{});
    const W wraps = counters.at_least(voters);
    counters.subtract(voters, wraps);
    HOROSIGN_UNROLL
    for (int p = 0; p < kPlanes; ++p) {
      if (1 << p < voters) store_words(t.next_carry + p * t.words + w, counters.plane[p]);
    }
    store_words<W>(t.verdict.negative + w, ~wraps);
    return;
  }

  int most = voters;  // What a counter holds when every vote is -1. Half of that is a tie.
  if (ballots[0].nonzero) {
    most *= 2;  // A vote counts 2 for -1, 1 for 0 and nothing for +1.
    for (int v = 0; v < voters; ++v) {
      const W negative = load_words<W>(ballots[v].negative + w);
      counters.add(negative, negative | ~load_words<W>(ballots[v].nonzero + w));
    }
  } else {
    add_ballots(W{});
  }
  const W negative = counters.at_least(most / 2 + 1);
  store_words(t.verdict.negative + w, negative);
  if (t.verdict.nonzero) {
    store_words<W>(t.verdict.nonzero + w, negative | ~counters.at_least((most + 1) / 2));
  }
}

// A word's share of Kernels::compare: the bits where neither is 0, and those of them that differ.
struct Agreement {
  Word both, differ;
};

HOROSIGN_INLINE Agreement agreement(Bits a, Bits b, int64_t w) {
  const Word both = (a.nonzero ? a.nonzero[w] : ~Word{0}) & (b.nonzero ? b.nonzero[w] : ~Word{0});
  return {both, both & (a.negative[w] ^ b.negative[w])};
}

}  // namespace horosign

// The CPU's passes of local steps over one stretch, written once over a layer from lanes.h.
#pragma once

#include "kernels/cpu/blocks.h"
#include "kernels/distances.h"

namespace horosign::cpu {

// A stretch's arrays, a vector at a time.
template <class F>
struct StretchOf {
  using T = typename F::Number;
  using V = typename F::Value;

  HOROSIGN_INLINE explicit StretchOf(const Stretch& stretch)
      : weight(static_cast<typename F::Stored*>(stretch.weight)),
        master(kHasMaster<F> ? reinterpret_cast<T*>(stretch.master) : nullptr),
        shared(static_cast<T*>(stretch.shared)),
        momentum(static_cast<T*>(stretch.momentum)) {}

  HOROSIGN_INLINE void prefetch(int64_t word) const {
    prefetch_after(weight, word);
    if (master) prefetch_after(master, word);
    if (shared) prefetch_after(shared, word);
  }

  static HOROSIGN_INLINE V or_zeros(const T* array, int64_t i, int count) {
    return array ? load<V>(array + i, count) : V{};
  }

  HOROSIGN_INLINE V own_at(int64_t i, int count) const {
    return own_weight<F>(load<typename F::Raw>(weight + i, count), or_zeros(master, i, count),
                         master);
  }

  HOROSIGN_INLINE void set_own(int64_t i, V own, int count) const {
    if (master) store(master + i, own, count);
    store(weight + i, F::narrow(own), count);
  }

  typename F::Stored* weight;
  T *master, *shared, *momentum;
};

// Returns whether all was finite.
template <class F>
bool measure_stretch(const Stretch& stretch, Code code, void* ballot) {
  using L = typename F::Lanes;
  using W = WideOf<F>;
  using T = typename F::Number;
  using V = typename F::Value;
  const StretchOf<F> arrays(stretch);
  bool is_finite = true;
  // Candidates wait their turn here, since a branch for each block would often be mispredicted.
  constexpr int kMostWaiting = 8;
  Candidate<W> candidates[kMostWaiting];
  int waiting = 0;

  each_word(stretch.numel, [&](int64_t word, auto in_word) HOROSIGN_INLINE_LAMBDA {
    const int64_t place = stretch.first_word + word;
    const Word used = ~Word{0} >> (kWordBits - in_word);
    Candidate<W>& next = candidates[waiting];
    if (in_word < kWordBits) next.distances = {};
    constexpr int kSums = kPartialSums / kLanes<V>;
    V sums[kSums] = {}, largest{};
    Word negative = 0;
    arrays.prefetch(word);
    each_vector<V>(in_word, [&](int bit, int count) HOROSIGN_INLINE_LAMBDA {
      const int64_t i = word * kWordBits + bit;
      V distance = arrays.or_zeros(arrays.shared, i, count) - arrays.own_at(i, count);
      if (count < kLanes<V>) {
        distance = L::template mask<PatternOf<F>>(used >> bit) != 0 ? distance : V{};
      }
      next.distances.at[bit / kLanes<V>] = distance;
      negative |= L::top_bits(distance < 0) << bit;
      sums[bit / kLanes<V> % kSums] += size_of<F>(distance);
      largest = larger(largest, size_of<F>(distance));
    });
    T partial[kPartialSums];
    memcpy(partial, sums, sizeof partial);
    const T total = total_of(partial);
    const uint16_t scale = scale_of(total, in_word);
    is_finite &= is_finite_scale(scale);

    if (code == Code::Compact) {
      next.block = static_cast<Block*>(ballot) + place;
      next.total = total;
      next.count = in_word;
      memcpy(next.block->negative, &negative, sizeof negative);
      next.block->scale = scale;
      waiting += L::top_bits(largest > least_peak(total)) != 0;
      if (waiting == kMostWaiting) {
        try_peaks(candidates, waiting);
        waiting = 0;
      }
    } else if (code == Code::Fine) {
      FineBlock& block = static_cast<FineBlock*>(ballot)[place];
      code_finely(block, next.distances, total);
      is_finite &= is_finite_scale(block.scale);
    } else {
      memcpy(static_cast<T*>(ballot) + place * kWordBits, &next.distances, in_word * sizeof(T));
    }
  });
  try_peaks(candidates, waiting);
  return is_finite;
}

template <class F>
void outer_step_stretch(const Stretch& stretch, Code code, const OuterStep& given) {
  using W = WideOf<F>;
  using V = typename F::Value;
  const OuterStep step = given;  // A copy, which the stores below cannot be taken to change.
  const StretchOf<F> arrays(stretch);
  const auto factors = factors_of<typename F::Number>(step);
  const auto add = code == Code::Compact ? add_blocks<W, Code::Compact>
                   : code == Code::Fine  ? add_blocks<W, Code::Fine>
                                         : add_blocks<W, Code::Whole>;
  Numbers<W> sums, ballot{};

  each_word(stretch.numel, [&](int64_t word, auto in_word) HOROSIGN_INLINE_LAMBDA {
    const int64_t place = stretch.first_word + word;
    arrays.prefetch(word);
    add(sums, 0, step.ballots, step.voters, step.words, place);
    if (step.settles) {
      return each_vector<V>(in_word, [&](int bit, int count) HOROSIGN_INLINE_LAMBDA {
        const int64_t i = word * kWordBits + bit;
        const V shared = arrays.or_zeros(arrays.shared, i, count);
        arrays.set_own(i, settled(shared, sums.at[bit / kLanes<V>], factors), count);
      });
    }
    if (arrays.momentum) prefetch_after(arrays.momentum, word);
    // Adding to -0 changes no number, whereas +0 would change the sign of a zero.
    if (step.own) add(ballot, -0.0f, step.own, 1, 0, place);
    each_vector<V>(in_word, [&](int bit, int count) HOROSIGN_INLINE_LAMBDA {
      const int64_t i = word * kWordBits + bit;
      const unsigned v = unsigned(bit) / kLanes<V>;
      V own = arrays.own_at(i, count);
      V shared = arrays.or_zeros(arrays.shared, i, count);
      V m = arrays.or_zeros(arrays.momentum, i, count);
      outer_element(own, shared, m, arrays.momentum, sums.at[v], ballot.at[v], factors);
      if (arrays.momentum) store(arrays.momentum + i, m, count);
      if (arrays.shared) store(arrays.shared + i, shared, count);
      arrays.set_own(i, own, count);
    });
  });
}

}  // namespace horosign::cpu

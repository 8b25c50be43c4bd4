// The CPU's passes of local steps over one stretch, written once over a layer from lanes.h.
#pragma once

#include "kernels/cpu/passes.h"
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

  typename F::Stored* weight;
  T *master, *shared, *momentum;
};

// Returns whether all was finite.
template <class F>
bool measure_stretch(const Stretch& stretch, bool whole, void* ballot) {
  using L = typename F::Lanes;
  using T = typename F::Number;
  using V = typename F::Value;
  const StretchOf<F> arrays(stretch);
  bool is_finite = true;

  each_word(stretch.numel, [&](int64_t word, auto in_word) HOROSIGN_INLINE_LAMBDA {
    const int64_t place = stretch.first_word + word;
    const Word used = ~Word{0} >> (kWordBits - in_word);
    constexpr int kVectors = kPartialSums / kLanes<V>;
    V sums[kVectors] = {};
    Word negative = 0;
    arrays.prefetch(word);
    each_vector<V>(in_word, [&](int bit, int count) HOROSIGN_INLINE_LAMBDA {
      const int64_t i = word * kWordBits + bit;
      V distance = arrays.or_zeros(arrays.shared, i, count) - arrays.own_at(i, count);
      if (count < kLanes<V>) {
        distance = lane_mask<L, typename WideOf<F>::Pattern>(used >> bit) != 0 ? distance : V{};
      }
      if (whole) store(static_cast<T*>(ballot) + place * kWordBits + bit, distance, count);
      negative |= L::top_bits(distance < 0) << bit;
      sums[bit / kLanes<V> % kVectors] += size_of(distance);
    });
    T partial[kPartialSums];
    memcpy(partial, sums, sizeof partial);
    const uint16_t scale = scale_of(partial, in_word);
    is_finite &= is_finite_scale(scale);
    if (whole) return;
    Block& block = static_cast<Block*>(ballot)[place];
    memcpy(block.negative, &negative, sizeof negative);
    block.scale = scale;
  });
  return is_finite;
}

// For every value of a vector's bits, the sign bit in each lane whose bit is set.
template <class Pattern, int kCount>
static constexpr auto kSigns = [] {
  struct {
    Pattern of[1 << kCount][kCount];
  } signs{};
  for (int bits = 0; bits < 1 << kCount; ++bits) {
    for (int lane = 0; lane < kCount; ++lane) {
      signs.of[bits][lane] = Pattern(bits >> lane & 1) << (8 * sizeof(Pattern) - 1);
    }
  }
  return signs;
}();

// Gives a function from (bit, count) to those elements of the block at `place` of `ballot`.
template <class F, bool kWhole>
HOROSIGN_INLINE auto block_at(const void* ballot, int64_t place) {
  using T = typename F::Number;
  using V = typename F::Value;
  if constexpr (kWhole) {
    const T* values = static_cast<const T*>(ballot) + place * kWordBits;
    return [=](int bit, int count) HOROSIGN_INLINE_LAMBDA { return load<V>(values + bit, count); };
  } else {
    using Pattern = typename WideOf<F>::Pattern;
    using U = typename F::Lanes::template Of<Pattern>;
    const Block& block = static_cast<const Block*>(ballot)[place];
    const U scale = bit_cast<U>(splat<V>(widen_scale<T>(block.scale)));
    return [&block, scale](int bit, int) HOROSIGN_INLINE_LAMBDA {
      const unsigned bits = (block.negative[bit / 8] >> bit % 8) % (1u << kLanes<V>);
      return bit_cast<V>(scale ^ load<U>(kSigns<Pattern, kLanes<V>>.of[bits], kLanes<V>));
    };
  }
}

template <class F, bool kWhole>
void outer_step_stretch(const Stretch& stretch, const OuterStep& given) {
  using V = typename F::Value;
  const OuterStep step = given;  // A copy, which the stores below cannot be taken to change.
  const StretchOf<F> arrays(stretch);
  const auto factors = factors_of<typename F::Number>(step);

  each_word(stretch.numel, [&](int64_t word, auto in_word) HOROSIGN_INLINE_LAMBDA {
    const int64_t place = stretch.first_word + word;
    arrays.prefetch(word);
    if (arrays.momentum) prefetch_after(arrays.momentum, word);
    V sums[kWordBits / kLanes<V>];
#pragma GCC unroll 8
    for (V& sum : sums) sum = V{};
    for (int voter = 0; voter < step.voters; ++voter) {
      const auto theirs = block_at<F, kWhole>(step.ballots, voter * step.words + place);
      each_vector<V>(in_word, [&](int bit, int count) HOROSIGN_INLINE_LAMBDA {
        sums[bit / kLanes<V>] += theirs(bit, count);
      });
    }
    each_vector<V>(in_word, [&](int bit, int count) HOROSIGN_INLINE_LAMBDA {
      const int64_t i = word * kWordBits + bit;
      const V sum = sums[bit / kLanes<V>];
      const V ballot = step.own ? block_at<F, kWhole>(step.own, place)(bit, count) : V{};
      V own = arrays.own_at(i, count);
      V shared = arrays.or_zeros(arrays.shared, i, count);
      V m = arrays.or_zeros(arrays.momentum, i, count);
      outer_element(own, shared, m, arrays.momentum, sum, ballot, factors);
      if (arrays.momentum) store(arrays.momentum + i, m, count);
      if (arrays.shared) store(arrays.shared + i, shared, count);
      if (arrays.master) store(arrays.master + i, own, count);
      store(arrays.weight + i, F::narrow(own), count);
    });
  });
}

}  // namespace horosign::cpu

// How a block of distances is coded and decoded: the only copy, for every CPU path and for CUDA.
// types.h states the arithmetic. `V` is the number `T`, or a vector of them.
#pragma once

#include "kernels/formats.h"

namespace horosign {

// A block's sizes are added up in this many sums, each over every eighth element.
constexpr int kPartialSums = 8;

template <class V>
HOROSIGN_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
HOROSIGN_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

// The bits of F's numbers as integers.
template <class F>
using PatternOf = std::conditional_t<sizeof(typename F::Number) == 4, uint32_t, uint64_t>;
template <class F>
using PatternsOf = typename F::Lanes::template Of<PatternOf<F>>;

template <class F>
HOROSIGN_INLINE typename F::Value size_of(typename F::Value distance) {
  return bit_cast<typename F::Value>(bit_cast<PatternsOf<F>>(distance) & ~PatternOf<F>{0} >> 1);
}

template <class T>
HOROSIGN_INLINE T total_of(const T (&sums)[kPartialSums]) {
  const T even = (sums[0] + sums[4]) + (sums[2] + sums[6]);
  const T odd = (sums[1] + sums[5]) + (sums[3] + sums[7]);
  return even + odd;
}

template <class T>
HOROSIGN_INLINE uint16_t to_bfloat16(T value) {
  return BFloat16<ScalarLanes>::narrow(static_cast<float>(value));
}

template <class T>
HOROSIGN_INLINE T from_bfloat16(uint16_t bits) {
  return BFloat16<ScalarLanes>::widen(bits);
}

// A NaN loses its sign bit here, with which it would pass for peaks.
template <class T>
HOROSIGN_INLINE uint16_t scale_of(T size, int divisor) {
  return to_bfloat16(size / T(divisor)) & (Block::kHasPeaks - 1);
}

HOROSIGN_INLINE bool is_finite_scale(uint16_t scale) {
  return scale < BFloat16<ScalarLanes>::kInfinity;
}

// The three largest of some sizes, in each lane. With a NaN among them it means nothing.
template <class V>
struct Largest {
  V first{}, second{}, third{};

  HOROSIGN_INLINE void add(V size) {
    third = larger(third, smaller(second, size));
    second = larger(second, smaller(first, size));
    first = larger(first, size);
  }

  HOROSIGN_INLINE void add(const Largest& other) {
    third = larger(larger(third, other.third),
                   larger(smaller(second, other.first), smaller(first, other.second)));
    second = larger(larger(second, other.second), smaller(first, other.first));
    first = larger(first, other.first);
  }
};

// Peaks can be the better code only if a size is above this. Otherwise they gain at most
// 3 * (total/14)^2, and signs gain about total^2 / 64 or more, unless their scale is a denormal.
template <class T>
HOROSIGN_INLINE T least_peak(T total) {
  return total < T(0x1p-120) ? T{0} : total * T(1.0 / 14);
}

// What `scale` takes off the squared error of `count` sizes that add up to `total`. In fp64 no
// product with a bfloat16 overflows or underflows.
HOROSIGN_INLINE double gain_of(uint16_t scale, double total, int count) {
  const double size = from_bfloat16<double>(scale);
  return size * (2 * total - count * size);
}

template <class T>
HOROSIGN_INLINE bool peaks_are_better(const Largest<T>& sizes, T total, uint16_t scale, int count) {
  const double peaks = gain_of(to_bfloat16(sizes.first), sizes.first, 1) +
                       gain_of(to_bfloat16(sizes.second), sizes.second, 1) +
                       gain_of(to_bfloat16(sizes.third), sizes.third, 1);
  return is_finite_scale(scale) && peaks > gain_of(scale, total, count);
}

// A Block's three largest elements.
class Peaks {
 public:
  static constexpr int kCount = 3;

  Peaks() = default;

  HOROSIGN_INLINE explicit Peaks(const Block& block)
      : values_(bit_cast<Word>(block.negative)),
        places_(uint32_t(values_ >> 48) | uint32_t{block.scale} << 16) {}

  // Takes kCount elements, in the order of their places.
  template <class T>
  HOROSIGN_INLINE void push(int place, T distance) {
    values_ = values_ >> 16 | Word{to_bfloat16(distance)} << 32;
    places_ = places_ >> 8 | uint32_t(place) << 16;
  }

  HOROSIGN_INLINE void write(Block& block) const {
    const Word bytes = values_ | Word{places_} << 48;
    memcpy(block.negative, &bytes, sizeof bytes);
    block.scale = uint16_t(Block::kHasPeaks | places_ >> 16);
  }

  // The elements at `places`.
  template <class T, class V>
  HOROSIGN_INLINE V at(V places) const {
    V result{};
    HOROSIGN_UNROLL
    for (int k = 0; k < kCount; ++k) {
      const V value = splat<V>(from_bfloat16<T>(uint16_t(values_ >> 16 * k)));
      result = places == T(int(places_ >> 8 * k & 63)) ? value : result;
    }
    return result;
  }

 private:
  Word values_ = 0;
  uint32_t places_ = 0;
};

// How many peaks have the third's size. They are the first elements of that size.
template <class T>
HOROSIGN_INLINE int tied_peaks(const Largest<T>& sizes) {
  return 1 + (sizes.second == sizes.third) + (sizes.first == sizes.third);
}

// `total` shows a NaN, which a maximum may drop.
template <class T>
HOROSIGN_INLINE uint16_t fine_scale_of(T largest, T total) {
  return scale_of(total != total ? total : largest, FineBlock::kTopLevel);
}

// Under any other scale, every level is 0.
HOROSIGN_INLINE bool has_levels(uint16_t scale) { return scale && is_finite_scale(scale); }

// Adding this rounds a small number to a whole one, and leaves that in the lowest bits of the sum.
template <class T>
constexpr T kRounder = sizeof(T) == 4 ? T(0x1.8p23) : T(0x1.8p52);

// The four bits of each distance's level.
template <class F, class T = typename F::Number, class V = typename F::Value>
HOROSIGN_INLINE PatternsOf<F> level_of(V distance, T scale) {
  const V top = splat<V>(T{FineBlock::kTopLevel});
  const V level = larger(smaller(distance / scale, top), -top);
  return bit_cast<PatternsOf<F>>(level + kRounder<T>) & 15u;
}

// The element whose level is in the lowest four of `bits`.
template <class F, class T = typename F::Number, class V = typename F::Value>
HOROSIGN_INLINE V from_level(PatternsOf<F> bits, T scale) {
  constexpr T kZero = kRounder<T> + 8;
  return (bit_cast<V>((bits & 15u) ^ bit_cast<PatternOf<F>>(T{kZero})) - kZero) * scale;
}

}  // namespace horosign

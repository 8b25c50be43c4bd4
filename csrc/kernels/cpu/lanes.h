// The layer under the CPU kernels, in the compiler's own vectors. This is the whole portable
// layer; another replaces the few functions for which its processor has an instruction.
#pragma once

#include "kernels/formats.h"

namespace horosign::cpu {

template <class T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(V{}[0]);

// `L` is the layer that derives from this. It must be local to its file, which makes everything
// that is compiled for it local too.
template <class L, int kBytes>
struct VectorLanes : SoftHalf<L> {
  template <class T>
  using Of = typename VectorOf<T, kBytes>::Type;
  using Shorts = typename VectorOf<uint16_t, kBytes / 2>::Type;

  static HOROSIGN_INLINE Of<uint32_t> extend(Shorts bits) {
    return __builtin_convertvector(bits, Of<uint32_t>);
  }

  // No lane is above 0xffff.
  static HOROSIGN_INLINE Shorts truncate(Of<uint32_t> bits) {
    return __builtin_convertvector(bits, Shorts);
  }

  template <class V>
  static HOROSIGN_INLINE V sqrt(V value) {
    for (int i = 0; i < kLanes<V>; ++i) value[i] = ScalarLanes::sqrt(value[i]);
    return value;
  }

  template <class V, class Function>
  static HOROSIGN_INLINE V map(V value, Function function) {
    for (int i = 0; i < kLanes<V>; ++i) value[i] = function(value[i]);
    return value;
  }

  // Lanes of the unsigned `T`, all ones in lane i where bit i is set and else zero.
  template <class T>
  static HOROSIGN_INLINE Of<T> mask(Word bits) {
    static_assert(kLanes<Of<T>> <= 8 * sizeof(T));
    Of<T> place{};
    for (int i = 0; i < kLanes<Of<T>>; ++i) place[i] = static_cast<T>(1u << i);
    return bit_cast<Of<T>>((place & static_cast<T>(bits)) == place);
  }

  // Bit i of the result is the top bit of lane i.
  template <class V>
  static HOROSIGN_INLINE Word top_bits(V lanes) {
    // One multiplication moves the top bits of all of a word's lanes next to each other.
    constexpr int kWidth = 8 * sizeof(lanes[0]), kPerWord = 64 / kWidth;
    Word tops = 0, gather = 0, result = 0;
    for (int i = 0; i < kPerWord; ++i) {
      tops |= Word{1} << (kWidth * i + kWidth - 1);
      gather |= Word{1} << (kWidth - 1) * i;
    }
    const auto words = bit_cast<Of<Word>>(lanes) & tops;
    for (int i = 0; i < kBytes / 8; ++i) {
      result |= words[i] * gather >> (64 - kPerWord) << kPerWord * i;
    }
    return result;
  }
};

// Loads `count` elements. Spare lanes repeat the last one, so they hold nothing that it does not.
template <class V, class T>
HOROSIGN_INLINE V load(const T* from, int count) {
  V lanes{};
  if (count == kLanes<V>) {
    memcpy(&lanes, from, sizeof lanes);
  } else {
    for (int i = 0; i < kLanes<V>; ++i) lanes[i] = from[i < count ? i : count - 1];
  }
  return lanes;
}

template <class V, class T>
HOROSIGN_INLINE void store(T* to, V lanes, int count) {
  if (count == kLanes<V>) {
    memcpy(to, &lanes, sizeof lanes);
  } else {
    memcpy(to, &lanes, count * sizeof(T));
  }
}

}  // namespace horosign::cpu

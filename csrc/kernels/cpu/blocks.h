// Codes and decodes one block of distances in vectors. `W` is Float32 or Float64 of a layer.
#pragma once

#include "kernels/codes.h"
#include "kernels/cpu/passes.h"

namespace horosign::cpu {

// The 64 numbers of a block.
template <class W>
struct Numbers {
  static constexpr int kWidth = kLanes<typename W::Value>, kVectors = kWordBits / kWidth;
  typename W::Value at[kVectors];

  HOROSIGN_INLINE typename W::Number operator[](int i) const { return at[i / kWidth][i % kWidth]; }
};

// Lane i holds i.
template <class V>
HOROSIGN_INLINE V lane_numbers() {
  V numbers{};
  HOROSIGN_UNROLL
  for (int i = 0; i < kLanes<V>; ++i) numbers[i] = i;
  return numbers;
}

// Lane i gets lane i ^ distance.
template <class V>
HOROSIGN_INLINE V exchanged(V lanes, int distance) {
  V result{};
  HOROSIGN_UNROLL
  for (int i = 0; i < kLanes<V>; ++i) result[i] = lanes[i ^ distance];
  return result;
}

template <class W>
HOROSIGN_INLINE Largest<typename W::Number> largest_of(const Numbers<W>& distances) {
  using V = typename W::Value;
  Largest<V> sizes;
  HOROSIGN_UNROLL
  for (const V& distance : distances.at) sizes.add(size_of<W>(distance));
  HOROSIGN_UNROLL
  for (int apart = kLanes<V> / 2; apart; apart /= 2) {
    sizes.add(Largest<V>{exchanged(sizes.first, apart), exchanged(sizes.second, apart),
                         exchanged(sizes.third, apart)});
  }
  return {sizes.first[0], sizes.second[0], sizes.third[0]};
}

// A block whose signs are written, and whose peaks may be the better code.
template <class W>
struct Candidate {
  Numbers<W> distances;
  Block* block;
  typename W::Number total;
  int count;
};

template <class W>
HOROSIGN_INLINE void try_peaks(const Candidate<W>& candidate) {
  const auto& [distances, block, total, count] = candidate;
  using L = typename W::Lanes;
  const auto sizes = largest_of(distances);
  if (!peaks_are_better(sizes, total, block->scale, count)) return;
  Word chosen = 0, tied = 0;
  HOROSIGN_UNROLL
  for (int v = 0; v < distances.kVectors; ++v) {
    const auto size = size_of<W>(distances.at[v]);
    chosen |= L::top_bits(size > sizes.third) << v * distances.kWidth;
    tied |= L::top_bits(size == sizes.third) << v * distances.kWidth;
  }
  for (int ties = tied_peaks(sizes); ties; --ties, tied &= tied - 1) chosen |= tied & -tied;
  Peaks peaks;
  for (; chosen; chosen &= chosen - 1) {
    const int place = __builtin_ctzll(chosen);
    peaks.push(place, distances[place]);
  }
  peaks.write(*block);
}

template <class W>
__attribute__((noinline)) void try_peaks(const Candidate<W>* candidates, int count) {
  for (int i = 0; i < count; ++i) try_peaks(candidates[i]);
}

template <class W>
__attribute__((noinline)) void code_finely(FineBlock& block, const Numbers<W>& distances,
                                           typename W::Number total) {
  using U = PatternsOf<W>;
  block = {{}, fine_scale_of(largest_of(distances).first, total)};
  if (!has_levels(block.scale)) return;
  const auto scale = from_bfloat16<typename W::Number>(block.scale);
  for (int v = 0; v < distances.kVectors; ++v) {
    U levels = level_of<W>(distances.at[v], scale) << 4 * lane_numbers<U>();
    HOROSIGN_UNROLL
    for (int apart = kLanes<U> / 2; apart; apart /= 2) levels |= exchanged(levels, apart);
    const PatternOf<W> bytes = levels[0];
    memcpy(block.levels + v * kLanes<U> / 2, &bytes, kLanes<U> / 2);
  }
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

// Adds the block at `place` of `ballot` to `sums`.
template <class W, Code kCode>
HOROSIGN_INLINE void add_block(Numbers<W>& sums, const void* ballot, int64_t place) {
  using T = typename W::Number;
  using V = typename W::Value;
  using U = PatternsOf<W>;
  const auto add = [&](auto elements_from) HOROSIGN_INLINE_LAMBDA {
#pragma GCC unroll 16
    for (int v = 0; v < Numbers<W>::kVectors; ++v) sums.at[v] += elements_from(v * kLanes<V>);
  };
  if constexpr (kCode == Code::Whole) {
    const T* values = static_cast<const T*>(ballot) + place * kWordBits;
    add([&](int i) HOROSIGN_INLINE_LAMBDA { return load<V>(values + i, kLanes<V>); });
  } else if constexpr (kCode == Code::Fine) {
    const FineBlock& block = static_cast<const FineBlock*>(ballot)[place];
    const T scale = from_bfloat16<T>(block.scale);
    add([&](int i) HOROSIGN_INLINE_LAMBDA {
      PatternOf<W> bytes = 0;
      memcpy(&bytes, block.levels + i / 2, kLanes<V> / 2);
      return from_level<W>(splat<U>(bytes) >> 4 * lane_numbers<U>(), scale);
    });
  } else if (const Block& block = static_cast<const Block*>(ballot)[place];
             __builtin_expect(block.scale & Block::kHasPeaks, false)) {
    const Peaks peaks(block);
    add([&](int i) HOROSIGN_INLINE_LAMBDA { return peaks.at<T>(lane_numbers<V>() + T(i)); });
  } else {
    const U scale = bit_cast<U>(splat<V>(from_bfloat16<T>(block.scale)));
    add([&](int i) HOROSIGN_INLINE_LAMBDA {
      const unsigned bits = (block.negative[i / 8] >> i % 8) % (1u << kLanes<V>);
      return bit_cast<V>(scale ^ load<U>(kSigns<PatternOf<W>, kLanes<V>>.of[bits], kLanes<V>));
    });
  }
}

// Sets `result` to `start` plus the block at `place` of each of `voters` ballots in turn.
template <class W, Code kCode>
void add_blocks(Numbers<W>& result, typename W::Number start, const void* ballots, int voters,
                int64_t words, int64_t place) {
  Numbers<W> sums;  // Local, so that it can stay in registers.
  HOROSIGN_UNROLL
  for (auto& sum : sums.at) sum = splat<typename W::Value>(start);
  for (; voters > 0; --voters, place += words) add_block<W, kCode>(sums, ballots, place);
  HOROSIGN_UNROLL
  for (int v = 0; v < sums.kVectors; ++v) result.at[v] = sums.at[v];
}

}  // namespace horosign::cpu

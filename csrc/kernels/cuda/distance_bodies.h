// The bodies of measure and outer_step. See bucket_bodies.h for what a body is.
#pragma once

#include "kernels/cuda/groups.h"
#include "kernels/distances.h"

namespace horosign::cuda {

static_assert(kGroup == kPartialSums);

// A stretch that is not empty, and where it lies in the grid.
template <class F>
struct StretchRow {
  using T = typename F::Number;
  int64_t first_block, numel, first_word;
  typename F::Stored* weight;
  T *master, *shared, *momentum;
  int32_t stretch;

  static HOROSIGN_INLINE Group<T> or_zeros(const T* array, int64_t i, int count) {
    return array ? load(array + i, count) : Group<T>{};
  }

  HOROSIGN_INLINE Group<T> own_at(int64_t i, int count) const {
    Group<T> own = or_zeros(master, i, count);
    const auto weights = load(weight + i, count);
    HOROSIGN_UNROLL
    for (int e = 0; e < kGroup; ++e) own.at[e] = own_weight<F>(weights.at[e], own.at[e], master);
    return own;
  }
};

// A thread takes one block of the ballot, since its scale needs all 64 elements.
template <class F>
struct Measure {
  using Row = StretchRow<F>;
  static constexpr int64_t kTile = kThreads * kWordBits;
  bool whole;
  void* ballot;
  int32_t* nonfinite;

  HOROSIGN_INLINE void operator()(const Row* rows, int count, int64_t block, int thread) const {
    using T = typename F::Number;
    const Row row = row_of(rows, count, block);
    const int64_t word = (block - row.first_block) * kThreads + thread;
    const int64_t first = word * kWordBits, place = row.first_word + word;
    if (first >= row.numel) return;
    Group<T> sums{};
    HOROSIGN_ROLLED
    for (int bit = 0; bit < kWordBits; bit += kGroup) {
      uint32_t negative = 0;
      if (const int present = count_from(first + bit, row.numel)) {
        Group<T> distance = row.or_zeros(row.shared, first + bit, present);
        const Group<T> own = row.own_at(first + bit, present);
        HOROSIGN_UNROLL
        for (int e = 0; e < kGroup; ++e) {
          distance.at[e] = e < present ? distance.at[e] - own.at[e] : T{0};
          negative |= uint32_t{distance.at[e] < 0} << e;
          sums.at[e] += size_of(distance.at[e]);
        }
        if (whole) store(static_cast<T*>(ballot) + place * kWordBits + bit, distance, present);
      }
      if (!whole) static_cast<Block*>(ballot)[place].negative[bit / 8] = uint8_t(negative);
    }
    const uint16_t scale = scale_of(sums.at, count_from<kWordBits>(first, row.numel));
    if (!whole) static_cast<Block*>(ballot)[place].scale = scale;
    // Threads that race here store the same value.
    if (nonfinite && !is_finite_scale(scale)) nonfinite[row.stretch] = 1;
  }
};

// A thread takes one group.
template <class F>
struct StepOuter {
  using Row = StretchRow<F>;
  using T = typename F::Number;
  static constexpr int64_t kTile = kThreads * kGroup;
  bool whole;
  OuterStep step;
  OuterFactors<T> factors;

  HOROSIGN_INLINE void operator()(const Row* rows, int count, int64_t block, int thread) const {
    const Row row = row_of(rows, count, block);
    const int64_t i = (block - row.first_block) * kTile + thread * kGroup;
    const int present = count_from(i, row.numel);
    if (!present) return;
    const int64_t place = row.first_word * kWordBits + i;
    Group<T> sum{};
    HOROSIGN_ROLLED
    for (int voter = 0; voter < step.voters; ++voter) {
      const auto theirs = ballot_at(step.ballots, voter * step.words * kWordBits + place, present);
      HOROSIGN_UNROLL
      for (int e = 0; e < kGroup; ++e) sum.at[e] += theirs.at[e];
    }
    const Group<T> ballot = step.own ? ballot_at(step.own, place, present) : Group<T>{};
    Group<T> shared = row.or_zeros(row.shared, i, present);
    Group<T> m = row.or_zeros(row.momentum, i, present);
    Group<T> own = row.own_at(i, present);
    Group<typename F::Stored> weights;
    HOROSIGN_UNROLL
    for (int e = 0; e < kGroup; ++e) {
      outer_element(own.at[e], shared.at[e], m.at[e], row.momentum, sum.at[e], ballot.at[e],
                    factors);
      weights.at[e] = F::narrow(own.at[e]);
    }
    if (row.momentum) store(row.momentum + i, m, present);
    if (row.shared) store(row.shared + i, shared, present);
    if (row.master) store(row.master + i, own, present);
    store(row.weight + i, weights, present);
  }

 private:
  HOROSIGN_INLINE Group<T> ballot_at(const void* ballot, int64_t element, int present) const {
    if (whole) return load(static_cast<const T*>(ballot) + element, present);
    const Block& block = static_cast<const Block*>(ballot)[element >> 6];
    const uint32_t negative = block.negative[element >> 3 & 7];
    const T scale = widen_scale<T>(block.scale);
    Group<T> values;
    HOROSIGN_UNROLL
    for (int e = 0; e < kGroup; ++e) values.at[e] = negative & 1u << e ? -scale : scale;
    return values;
  }
};

}  // namespace horosign::cuda

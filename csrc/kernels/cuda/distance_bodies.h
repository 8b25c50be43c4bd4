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

  // With +0 for those that do not exist.
  HOROSIGN_INLINE Group<T> distances_at(int64_t i) const {
    const int count = count_from(i, numel);
    if (!count) return {};
    Group<T> distances = or_zeros(shared, i, count);
    const Group<T> own = own_at(i, count);
    HOROSIGN_UNROLL
    for (int e = 0; e < kGroup; ++e) {
      distances.at[e] = e < count ? distances.at[e] - own.at[e] : T{0};
    }
    return distances;
  }
};

// A thread takes one block of the ballot, since its scale needs all 64 elements. It reads them a
// second time for peaks or levels, so that it need not hold them all in registers.
template <class F>
struct Measure {
  using Row = StretchRow<F>;
  using T = typename F::Number;
  static constexpr int64_t kTile = kThreads * kWordBits;
  Code code;
  void* ballot;
  int32_t* nonfinite;

  HOROSIGN_INLINE void operator()(const Row* rows, int count, int64_t block, int thread) const {
    const Row row = row_of(rows, count, block);
    const int64_t word = (block - row.first_block) * kThreads + thread;
    const int64_t first = word * kWordBits, place = row.first_word + word;
    const int present = count_from<kWordBits>(first, row.numel);
    if (!present) return;
    Group<T> sums{};
    Largest<T> sizes;
    HOROSIGN_ROLLED
    for (int bit = 0; bit < kWordBits; bit += kGroup) {
      const Group<T> distances = row.distances_at(first + bit);
      uint32_t negative = 0;
      HOROSIGN_UNROLL
      for (int e = 0; e < kGroup; ++e) {
        const T size = size_of<F>(distances.at[e]);
        negative |= uint32_t{distances.at[e] < 0} << e;
        sums.at[e] += size;
        sizes.add(size);
      }
      if (code == Code::Compact) block_at<Block>(place).negative[bit / 8] = uint8_t(negative);
      if (code == Code::Whole) {
        store(static_cast<T*>(ballot) + place * kWordBits + bit, distances,
              count_from(bit, present));
      }
    }
    const T total = total_of(sums.at);
    const uint16_t scale = scale_of(total, present);
    bool is_finite = is_finite_scale(scale);
    if (code == Code::Fine) {
      const uint16_t fine_scale = fine_scale_of(sizes.first, total);
      is_finite &= is_finite_scale(fine_scale);
      write_levels(block_at<FineBlock>(place), row, first, fine_scale);
    } else if (code == Code::Compact) {
      block_at<Block>(place).scale = scale;
      if (sizes.first > least_peak(total) && peaks_are_better(sizes, total, scale, present)) {
        peaks_of(row, first, sizes).write(block_at<Block>(place));
      }
    }
    // Threads that race here store the same value.
    if (nonfinite && !is_finite) nonfinite[row.stretch] = 1;
  }

 private:
  template <class Item>
  HOROSIGN_INLINE Item& block_at(int64_t place) const {
    return static_cast<Item*>(ballot)[place];
  }

  static HOROSIGN_INLINE Peaks peaks_of(const Row& row, int64_t first, const Largest<T>& sizes) {
    Peaks peaks;
    int ties = tied_peaks(sizes);
    HOROSIGN_ROLLED
    for (int bit = 0; bit < kWordBits; bit += kGroup) {
      const Group<T> distances = row.distances_at(first + bit);
      HOROSIGN_UNROLL
      for (int e = 0; e < kGroup; ++e) {
        const T size = size_of<F>(distances.at[e]);
        if (size > sizes.third || (size == sizes.third && ties-- > 0)) {
          peaks.push(bit + e, distances.at[e]);
        }
      }
    }
    return peaks;
  }

  static HOROSIGN_INLINE void write_levels(FineBlock& block, const Row& row, int64_t first,
                                           uint16_t scale) {
    block.scale = scale;
    HOROSIGN_ROLLED
    for (int bit = 0; bit < kWordBits; bit += kGroup) {
      uint32_t levels = 0;
      if (has_levels(scale)) {
        const Group<T> distances = row.distances_at(first + bit);
        HOROSIGN_UNROLL
        for (int e = 0; e < kGroup; ++e) {
          levels |= uint32_t(level_of<F>(distances.at[e], from_bfloat16<T>(scale))) << 4 * e;
        }
      }
      memcpy(block.levels + bit / 2, &levels, sizeof levels);
    }
  }
};

// A thread takes one group.
template <class F>
struct StepOuter {
  using Row = StretchRow<F>;
  using T = typename F::Number;
  static constexpr int64_t kTile = kThreads * kGroup;
  Code code;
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
    Group<T> shared = row.or_zeros(row.shared, i, present), own;
    if (step.settles) {
      HOROSIGN_UNROLL
      for (int e = 0; e < kGroup; ++e) own.at[e] = settled(shared.at[e], sum.at[e], factors);
    } else {
      const Group<T> ballot = step.own ? ballot_at(step.own, place, present) : Group<T>{};
      Group<T> m = row.or_zeros(row.momentum, i, present);
      own = row.own_at(i, present);
      HOROSIGN_UNROLL
      for (int e = 0; e < kGroup; ++e) {
        outer_element(own.at[e], shared.at[e], m.at[e], row.momentum, sum.at[e], ballot.at[e],
                      factors);
      }
      if (row.momentum) store(row.momentum + i, m, present);
      if (row.shared) store(row.shared + i, shared, present);
    }
    Group<typename F::Stored> weights;
    HOROSIGN_UNROLL
    for (int e = 0; e < kGroup; ++e) weights.at[e] = F::narrow(own.at[e]);
    if (row.master) store(row.master + i, own, present);
    store(row.weight + i, weights, present);
  }

 private:
  HOROSIGN_INLINE Group<T> ballot_at(const void* ballot, int64_t element, int present) const {
    if (code == Code::Whole) return load(static_cast<const T*>(ballot) + element, present);
    const int bit = int(element & 63);
    Group<T> values;
    if (code == Code::Fine) {
      const FineBlock& block = static_cast<const FineBlock*>(ballot)[element >> 6];
      const T scale = from_bfloat16<T>(block.scale);
      uint32_t levels;
      memcpy(&levels, block.levels + bit / 2, sizeof levels);
      HOROSIGN_UNROLL
      for (int e = 0; e < kGroup; ++e) values.at[e] = from_level<F>(levels >> 4 * e, scale);
    } else if (const Block& block = static_cast<const Block*>(ballot)[element >> 6];
               block.scale & Block::kHasPeaks) {
      const Peaks peaks(block);
      HOROSIGN_UNROLL
      for (int e = 0; e < kGroup; ++e) values.at[e] = peaks.at<T>(T(bit + e));
    } else {
      const uint32_t negative = block.negative[bit / 8];
      const T scale = from_bfloat16<T>(block.scale);
      HOROSIGN_UNROLL
      for (int e = 0; e < kGroup; ++e) values.at[e] = negative & 1u << e ? -scale : scale;
    }
    return values;
  }
};

}  // namespace horosign::cuda

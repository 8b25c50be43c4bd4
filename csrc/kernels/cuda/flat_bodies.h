// The bodies of the kernels that run over plain arrays. See bucket_bodies.h for what a body is.
#pragma once

#include "kernels/cuda/groups.h"
#include "kernels/rules.h"
#include "kernels/tally.h"

namespace horosign::cuda {

// A thread tallies one word.
template <int kPlanes>
struct TallyWords {
  using Row = Bits;
  Tally tally;

  HOROSIGN_INLINE void operator()(const Row* ballots, int, int64_t block, int thread) const {
    const int64_t w = block * kThreads + thread;
    Tally on_device = tally;
    on_device.ballots = ballots;
    if (w < tally.words) tally_words<Word, kPlanes>(on_device, w);
  }
};

// A thread counts one element. A warp reads one word of each ballot.
struct Count {
  using Row = Bits;
  int64_t numel;
  int32_t* sums;

  HOROSIGN_INLINE void operator()(const Row* ballots, int voters, int64_t block, int thread) const {
    const int64_t i = block * kThreads + thread;
    if (i >= numel) return;
    int against = 0;
    for (int v = 0; v < voters; ++v) against += ballots[v].negative[i >> 6] >> (i & 63) & 1;
    sums[i] = voters - 2 * against;
  }
};

// A few blocks stride over the words, so that few additions meet at the two totals.
struct Compare {
  using Row = Bits;  // It has no table.
  static constexpr int64_t kMostBlocks = 128;
  Bits ballot, verdict;
  int64_t words, stride;
  int64_t* counts;

  HOROSIGN_INLINE void operator()(const Row*, int, int64_t block, int thread) const {
    int64_t both = 0, differ = 0;
    for (int64_t w = block * kThreads + thread; w < words; w += stride) {
      const Agreement bits = agreement(ballot, verdict, w);
      both += bits_set(bits.both);
      differ += bits_set(bits.differ);
    }
    if (both) add(counts, both);
    if (differ) add(counts + 1, differ);
  }

 private:
#ifdef __CUDA_ARCH__
  static HOROSIGN_INLINE int bits_set(Word word) { return __popcll(word); }
  static HOROSIGN_INLINE void add(int64_t* total, int64_t n) {
    atomicAdd(reinterpret_cast<unsigned long long*>(total), static_cast<unsigned long long>(n));
  }
#else
  static HOROSIGN_INLINE int bits_set(Word word) { return __builtin_popcountll(word); }
  static HOROSIGN_INLINE void add(int64_t* total, int64_t n) { *total += n; }
#endif
};

// A thread reduces 16 bytes. It alone reads and writes them, so the output may be a source.
template <class F>
struct Reduce {
  using Row = const void*;
  using Stored = typename F::Stored;
  static constexpr int kCount = sizeof(Chunk) / sizeof(Stored);
  Reducer<F> reducer;
  ReduceOp op;
  Stored* output;
  int64_t numel;

  HOROSIGN_INLINE void operator()(const Row* sources, int count, int64_t block, int thread) const {
    const int64_t i = (block * kThreads + thread) * kCount;
    const int present = count_from<kCount>(i, numel);
    if (!present) return;
    Group<typename F::Value, kCount> total{};
    HOROSIGN_ROLLED
    for (int s = 0; s < count; ++s) {
      const auto source = load<kCount>(static_cast<const Stored*>(sources[s]) + i, present);
      HOROSIGN_UNROLL
      for (int e = 0; e < kCount; ++e) {
        const auto value = reducer.start(source.at[e]);
        total.at[e] = s ? reducer.combine(op, total.at[e], value) : value;
      }
    }
    Group<Stored, kCount> result;
    HOROSIGN_UNROLL
    for (int e = 0; e < kCount; ++e) result.at[e] = reducer.finish(total.at[e]);
    store(output + i, result, present);
  }
};

// A block copies one tile of one range, in the widest unit to which both ends are aligned.
struct CopyRanges {
  struct Row {
    int64_t first_block;
    Copy copy;
  };
  static constexpr int kTileBytes = 4 * kThreads * sizeof(Chunk);

  HOROSIGN_INLINE void operator()(const Row* rows, int count, int64_t block, int thread) const {
    const Row row = row_of(rows, count, block);
    const int64_t start = (block - row.first_block) * kTileBytes;
    const int bytes = count_from<kTileBytes>(start, static_cast<int64_t>(row.copy.bytes));
    char* to = static_cast<char*>(row.copy.to) + start;
    const char* from = static_cast<const char*>(row.copy.from) + start;
    if (!move<Chunk>(to, from, bytes, thread) && !move<uint32_t>(to, from, bytes, thread) &&
        !move<uint16_t>(to, from, bytes, thread)) {
      move<char>(to, from, bytes, thread);
    }
  }

 private:
  template <class Unit>
  static HOROSIGN_INLINE bool move(char* __restrict__ to, const char* __restrict__ from, int bytes,
                                   int thread) {
    constexpr int kUnit = sizeof(Unit);
    if (!aligned(to, kUnit) || !aligned(from, kUnit)) return false;
    const int units = bytes / kUnit;
    for (int u = thread; u < units; u += kThreads) {
      reinterpret_cast<Unit*>(to)[u] = reinterpret_cast<const Unit*>(from)[u];
    }
    const int spare = units * kUnit + thread;
    if (spare < bytes) to[spare] = from[spare];
    return true;
  }
};

}  // namespace horosign::cuda

// The bodies of cast, commit, advance and unpack. A body is what one thread of a launch does.
// Threads share nothing and never synchronize, so the host can run them one by one, in any order.
#pragma once

#include "kernels/cuda/groups.h"
#include "kernels/rules.h"

namespace horosign::cuda {

// A block takes one tile of one tensor, in rounds. In each round neighbouring threads take
// neighbouring groups, so a warp reads one stretch of each array and writes 32 bytes of a plane.
constexpr int kRounds = 4;
constexpr int64_t kRoundElements = kThreads * kGroup;
constexpr int64_t kTile = kRounds * kRoundElements;

// The bits of a verdict or a ballot, from some element to the end of its byte.
struct Signs {
  uint32_t negative, nonzero;

  template <class T>
  HOROSIGN_INLINE T value(int e) const {
    return nonzero & 1u << e ? (negative & 1u << e ? T{-1} : T{1}) : T{0};
  }
};

// Where a tensor that is not empty lies in the grid and in the planes.
struct Place {
  int64_t first_block, numel, first_byte;

  HOROSIGN_INLINE int64_t tile_start(int64_t block) const { return (block - first_block) * kTile; }

  // The byte of `plane` that holds element `i`.
  HOROSIGN_INLINE uint8_t& byte_of(Word* plane, int64_t i) const {
    return reinterpret_cast<uint8_t*>(plane)[first_byte + (i >> 3)];
  }

  HOROSIGN_INLINE Signs signs_at(Bits bits, int64_t i) const {
    const uint32_t nonzero = bits.nonzero ? byte_of(bits.nonzero, i) : 0xff;
    return {uint32_t{byte_of(bits.negative, i)} >> (i & 7), nonzero >> (i & 7)};
  }
};

// A slot, with its scalars already rounded: doubles are slow on most GPUs.
template <class F>
struct TensorRow : Place {
  const typename F::Stored* gradient;
  typename F::Stored* weight;
  float* master;
  typename F::Number* state[3];
  int32_t slot, zero_negative;
  Factors<typename F::Number> factors;

  template <Rule kRule>
  HOROSIGN_INLINE Group<Update<typename F::Number>> update_at(int64_t i, int count) const {
    using T = typename F::Number;
    Group<T> old[3] = {};
    HOROSIGN_UNROLL
    for (int k = 0; k < kStates<kRule>; ++k) old[k] = load(state[k] + i, count);
    // Last, because splitting 16-bit pairs waits for the load, and would hold up any after it.
    Group<typename F::Stored> g{};
    if (gradient) g = load(gradient + i, count);
    Group<Update<T>> next;
    HOROSIGN_UNROLL
    for (int e = 0; e < kGroup; ++e) {
      const T before[3] = {old[0].at[e], old[1].at[e], old[2].at[e]};
      next.at[e] = update<F, kRule>(F::widen(g.at[e]), before, factors);
    }
    return next;
  }
};

template <class F, Rule kRule>
struct Cast {
  using Row = TensorRow<F>;
  Bits ballot;
  int32_t* nonfinite;

  HOROSIGN_INLINE void operator()(const Row* rows, int count, int64_t block, int thread) const {
    const Row row = row_of(rows, count, block);
    const int64_t first = row.tile_start(block) + thread * kGroup;
    if constexpr (kRule == Rule::Sign) {
      // With so little to load, a thread must ask for all of it at once to keep the memory busy.
      if (row.gradient && aligned(row.gradient) && row.tile_start(block) + kTile <= row.numel) {
        Votes votes[kRounds];
        HOROSIGN_UNROLL
        for (int r = 0; r < kRounds; ++r) {
          votes[r] = signs_of(load_aligned<kGroup>(row.gradient + first + r * kRoundElements));
        }
        HOROSIGN_UNROLL
        for (int r = 0; r < kRounds; ++r) write(row, first + r * kRoundElements, votes[r], kGroup);
        return;
      }
    }
    // Groups past the tensor's end clear the rest of its last word.
    const int64_t end = words_for(row.numel) * kWordBits;
    HOROSIGN_ROLLED
    for (int64_t i = first; i < first + kTile && i < end; i += kRoundElements) {
      const int present = count_from(i, row.numel);
      write(row, i, present ? votes_at(row, i, present) : Votes{}, present);
    }
  }

 private:
  struct Votes {
    uint32_t negative = 0, nonzero = 0;
    bool nonfinite = false;
  };

  static HOROSIGN_INLINE Votes votes_at(const Row& row, int64_t i, int present) {
    if constexpr (kRule == Rule::Sign) {
      return row.gradient ? signs_of(load(row.gradient + i, present)) : Votes{};
    } else {
      const auto next = row.template update_at<kRule>(i, present);
      Votes votes;
      HOROSIGN_UNROLL
      for (int e = 0; e < kGroup; ++e) {
        votes.negative |= uint32_t{next.at[e].value < 0} << e;
        votes.nonzero |= uint32_t{next.at[e].value != 0} << e;
        votes.nonfinite |= next.at[e].poison != 0;
      }
      return votes;
    }
  }

  // Reads 16-bit elements two to a register, or the arithmetic would be slower than the memory.
  static HOROSIGN_INLINE Votes signs_of(const Group<typename F::Stored>& group) {
    using U = std::conditional_t<sizeof(typename F::Pattern) == 8, uint64_t, uint32_t>;
    constexpr int kRegisters = sizeof group / sizeof(U), kEach = kGroup / kRegisters;
    constexpr int kTop = 8 * sizeof(typename F::Pattern) - 1;
    constexpr U kFirsts = kEach == 2 ? 0x10001 : 1;
    const auto registers = bit_cast<Group<U, kRegisters>>(group);
    uint32_t negative = 0, nonzero = 0;
    U nonfinite = 0;
    HOROSIGN_UNROLL
    for (int r = 0; r < kRegisters; ++r) {
      const TopBits<U> signs = read_signs<F, U>(registers.at[r]);
      negative |= static_cast<uint32_t>(signs.negative >> kTop & kFirsts) << kEach * r;
      nonzero |= static_cast<uint32_t>(signs.nonzero >> kTop & kFirsts) << kEach * r;
      nonfinite |= signs.nonfinite;
    }
    // The second elements of pairs are now at bits 16, 18, ..., and belong at 1, 3, ...
    return {negative | negative >> 15, nonzero | nonzero >> 15, (nonfinite >> kTop & kFirsts) != 0};
  }

  HOROSIGN_INLINE void write(const Row& row, int64_t i, Votes votes, int present) const {
    const bool zeros_vote_negative = row.zero_negative;
    seal<kRule>(votes.negative, votes.nonzero, (1u << present) - 1, zeros_vote_negative);
    row.byte_of(ballot.negative, i) = static_cast<uint8_t>(votes.negative);
    if (ballot.nonzero) row.byte_of(ballot.nonzero, i) = static_cast<uint8_t>(votes.nonzero);
    if (votes.nonfinite) nonfinite[row.slot] = 1;  // Threads that race here store the same value.
  }
};

template <class F, Rule kRule>
struct Commit {
  using Row = TensorRow<F>;
  Bits verdict;

  HOROSIGN_INLINE void operator()(const Row* rows, int count, int64_t block, int thread) const {
    const Row row = row_of(rows, count, block);
    const int64_t first = row.tile_start(block) + thread * kGroup;
    HOROSIGN_ROLLED
    for (int64_t i = first; i < first + kTile && i < row.numel; i += kRoundElements) {
      const int present = count_from(i, row.numel);
      if constexpr (kRule != Rule::Sign) store_state(row, i, present);
      if (row.weight) move_weights(row, i, present);
    }
  }

 private:
  using T = typename F::Number;

  static HOROSIGN_INLINE void store_state(const Row& row, int64_t i, int present) {
    const auto next = row.template update_at<kRule>(i, present);
    HOROSIGN_UNROLL
    for (int k = 0; k < kStates<kRule>; ++k) {
      Group<T> state;
      HOROSIGN_UNROLL
      for (int e = 0; e < kGroup; ++e) state.at[e] = flush_denormal<T>(next.at[e].state[k]);
      store(row.state[k] + i, state, present);
    }
  }

  HOROSIGN_INLINE void move_weights(const Row& row, int64_t i, int present) const {
    const Signs signs = row.signs_at(verdict, i);
    Group<T> values{};
    if constexpr (kHasMaster<F>) {
      if (row.master) values = load(row.master + i, present);
    }
    auto weights = load(row.weight + i, present);
    HOROSIGN_UNROLL
    for (int e = 0; e < kGroup; ++e) {
      T value = F::widen(weights.at[e]);
      if constexpr (kHasMaster<F>) {
        if (row.master) value = reconcile<F>(weights.at[e], values.at[e]);
      }
      values.at[e] = step(value, signs.value<T>(e), row.factors);
      weights.at[e] = F::narrow(values.at[e]);
    }
    if constexpr (kHasMaster<F>) {
      if (row.master) store(row.master + i, values, present);
    }
    store(row.weight + i, weights, present);
  }
};

template <class F>
struct Advance {
  using T = typename F::Number;
  struct Row : Place {
    typename F::Stored* weight;
    T* shared;
    int32_t track;
    Moves<T> moves;
  };
  Bits bits[Track::kMoves];
  int32_t* edited;

  HOROSIGN_INLINE void operator()(const Row* rows, int count, int64_t block, int thread) const {
    const Row row = row_of(rows, count, block);
    const int64_t first = row.tile_start(block) + thread * kGroup;
    bool is_edited = false;
    HOROSIGN_ROLLED
    for (int64_t i = first; i < first + kTile && i < row.numel; i += kRoundElements) {
      const int present = count_from(i, row.numel);
      Signs bytes[Track::kMoves];
      HOROSIGN_UNROLL
      for (int k = 0; k < Track::kMoves; ++k) {
        bytes[k] = row.moves.is_made[k] ? row.signs_at(bits[k], i) : Signs{0, 0};
      }
      auto shared = load(row.shared + i, present);
      auto weights = load(row.weight + i, present);
      HOROSIGN_UNROLL
      for (int e = 0; e < kGroup; ++e) {
        T signs[Track::kMoves];
        HOROSIGN_UNROLL
        for (int k = 0; k < Track::kMoves; ++k) signs[k] = bytes[k].template value<T>(e);
        const auto edit = advance_element<F>(weights.at[e], shared.at[e], signs, row.moves);
        is_edited |= edit != 0 && e < present;
      }
      store(row.shared + i, shared, present);
      store(row.weight + i, weights, present);
    }
    if (is_edited) edited[row.track] = 1;  // Threads that race here store the same value.
  }
};

// This one only stores, so a thread takes 16 bytes, not a byte of the plane: each instruction of a
// warp then fills whole sectors of memory.
template <class F>
struct Unpack {
  using Row = TensorRow<F>;
  Bits bits;

  HOROSIGN_INLINE void operator()(const Row* rows, int count, int64_t block, int thread) const {
    using T = typename F::Number;
    constexpr int kCount = sizeof(Chunk) / sizeof(typename F::Stored);
    const Row row = row_of(rows, count, block);
    const int64_t first = row.tile_start(block) + thread * kCount;
    HOROSIGN_ROLLED
    for (int64_t i = first; i < first + kTile && i < row.numel; i += kThreads * kCount) {
      const Signs signs = row.signs_at(bits, i);
      Group<typename F::Stored, kCount> values;
      HOROSIGN_UNROLL
      for (int e = 0; e < kCount; ++e) values.at[e] = F::narrow(signs.value<T>(e));
      store(row.weight + i, values, count_from<kCount>(i, row.numel));
    }
  }
};

}  // namespace horosign::cuda

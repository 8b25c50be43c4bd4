// The CPU's passes over one tensor, written once over a layer from lanes.h.
#pragma once

#include "kernels/cpu/lanes.h"
#include "kernels/rules.h"

#define HOROSIGN_INLINE_LAMBDA __attribute__((always_inline))

namespace horosign::cpu {

// Calls visit(word, count) for each word of a tensor, with the number of elements in it.
template <class Visitor>
HOROSIGN_INLINE void each_word(int64_t numel, Visitor visit) {
  const int64_t whole = numel / kWordBits;
  for (int64_t word = 0; word < whole; ++word) visit(word, Constant<int{kWordBits}>{});
  if (numel % kWordBits) visit(whole, static_cast<int>(numel % kWordBits));
}

// Calls visit(offset, count) for each vector's worth of a word's `numel` elements.
template <class V, class Count, class Visitor>
HOROSIGN_INLINE void each_vector(Count numel, Visitor visit) {
  const int whole = numel - numel % kLanes<V>;
  for (int offset = 0; offset < whole; offset += kLanes<V>) visit(offset, kLanes<V>);
  if (whole < numel) visit(whole, numel - whole);
}

// One core's own prefetcher stops at each page; asking ahead keeps the memory busy across them.
// A pass with much arithmetic asks at each vector, since it would stall on a whole word's requests.
HOROSIGN_INLINE void prefetch_past(const void* element, size_t bytes_further = 0) {
  constexpr size_t kAheadBytes = 2048;
  constexpr int kIntoSecondLevel = 2;  // Of cache, which can wait for more lines at once.
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(element) + bytes_further + kAheadBytes;
  __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, kIntoSecondLevel);
}

// The same for a whole word.
template <class T>
HOROSIGN_INLINE void prefetch_after(const T* array, int64_t word) {
  constexpr size_t kLineBytes = 64, kWordBytes = kWordBits * sizeof(T);
  for (size_t line = 0; line < kWordBytes; line += kLineBytes) {
    prefetch_past(array, word * kWordBytes + line);
  }
}

// The format of F's arithmetic.
template <class F>
using WideOf = std::conditional_t<kHasMaster<F>, Float32<typename F::Lanes>, F>;

// A slot's gradient and state, a vector at a time.
template <class F, Rule kRule>
struct Inputs {
  using T = typename F::Number;
  using V = typename F::Value;

  HOROSIGN_INLINE explicit Inputs(const Slot& slot)
      : gradient(static_cast<const typename F::Stored*>(slot.gradient)),
        factors(factors_of<T>(slot)) {
    for (int k = 0; k < kStates<kRule>; ++k) state[k] = static_cast<T*>(slot.state[k]);
  }

  HOROSIGN_INLINE Update<V> update_at(int64_t i, int count) const {
    V old[3];
    HOROSIGN_UNROLL
    for (int k = 0; k < kStates<kRule>; ++k) {
      prefetch_past(state[k] + i);
      old[k] = load<V>(state[k] + i, count);
    }
    if (gradient) prefetch_past(gradient + i);
    const V g = gradient ? F::widen(load<typename F::Raw>(gradient + i, count)) : V{};
    return update<F, kRule>(g, old, factors);
  }

  const typename F::Stored* gradient;
  T* state[3] = {};
  Factors<T> factors;
};

// Returns whether all was finite.
template <class F, Rule kRule>
bool cast_tensor(const Slot& slot, Bits ballot) {
  using L = typename F::Lanes;
  using Pattern = typename F::Pattern;
  using Patterns = typename L::template Of<Pattern>;
  using V = typename F::Value;
  const Inputs<F, kRule> inputs(slot);
  const bool zeros_vote_negative = slot.zero_negative;
  Patterns nonfinite{};

  each_word(slot.numel, [&](int64_t word, auto in_word) HOROSIGN_INLINE_LAMBDA {
    const int64_t first = word * kWordBits;
    Word negative = 0, nonzero = 0;
    if constexpr (kRule != Rule::Sign) {
      each_vector<V>(in_word, [&](int bit, int count) HOROSIGN_INLINE_LAMBDA {
        const Update<V> next = inputs.update_at(first + bit, count);
        negative |= L::top_bits(next.value < 0) << bit;
        nonzero |= L::top_bits(next.value != 0) << bit;
        nonfinite |= bit_cast<Patterns>(next.poison != 0);
      });
    } else if (inputs.gradient) {
      prefetch_after(inputs.gradient, word);
      const auto* patterns = reinterpret_cast<const Pattern*>(inputs.gradient) + first;
      each_vector<Patterns>(in_word, [&](int bit, int count) HOROSIGN_INLINE_LAMBDA {
        const auto signs = read_signs<F, Pattern>(load<Patterns>(patterns + bit, count));
        negative |= L::top_bits(signs.negative) << bit;
        nonzero |= L::top_bits(signs.nonzero) << bit;
        nonfinite |= signs.nonfinite;
      });
    }
    seal<kRule>(negative, nonzero, ~Word{0} >> (kWordBits - in_word), zeros_vote_negative);
    ballot.negative[slot.first_word + word] = negative;
    if (ballot.nonzero) ballot.nonzero[slot.first_word + word] = nonzero;
  });
  return L::top_bits(nonfinite) == 0;
}

// One word of a verdict or a ballot.
struct Signs {
  HOROSIGN_INLINE Signs() : negative(0), nonzero(0) {}
  HOROSIGN_INLINE Signs(Bits bits, int64_t word)
      : negative(bits.negative[word]), nonzero(bits.nonzero ? bits.nonzero[word] : ~Word{0}) {}

  // A vector of the patterns of -1, +0 and +1 in the format `F`.
  template <class F>
  HOROSIGN_INLINE auto from(int bit) const {
    using L = typename F::Lanes;
    using Pattern = typename F::Pattern;
    constexpr Pattern kMinus = Pattern{1} << (8 * sizeof(Pattern) - 1);
    const auto signs = (L::template mask<Pattern>(negative >> bit) & kMinus) | F::kOne;
    return signs & L::template mask<Pattern>(nonzero >> bit);
  }

  Word negative, nonzero;
};

template <class F, Rule kRule>
void commit_tensor(const Slot& slot, Bits verdict) {
  using Raw = typename F::Raw;
  using V = typename F::Value;
  using Wide = WideOf<F>;
  const Inputs<F, kRule> inputs(slot);
  auto* const weight = static_cast<typename F::Stored*>(slot.weight);
  float* const master = kHasMaster<F> ? slot.master : nullptr;

  // State and weight share one loop, so that the weight moves while the divider is busy.
  each_word(slot.numel, [&](int64_t word, auto in_word) HOROSIGN_INLINE_LAMBDA {
    const Signs signs = weight ? Signs(verdict, slot.first_word + word) : Signs();
    each_vector<V>(in_word, [&](int bit, int count) HOROSIGN_INLINE_LAMBDA {
      const int64_t i = word * kWordBits + bit;
      if constexpr (kRule != Rule::Sign) {
        const Update<V> next = inputs.update_at(i, count);
        HOROSIGN_UNROLL
        for (int k = 0; k < kStates<kRule>; ++k) {
          store(inputs.state[k] + i, flush_denormal<typename F::Number>(next.state[k]), count);
        }
      }
      if (!weight) return;
      prefetch_past(weight + i);
      if (master) prefetch_past(master + i);
      const Raw raw = load<Raw>(weight + i, count);
      V value = F::widen(raw);
      if constexpr (kHasMaster<F>) {
        if (master) value = reconcile<F>(raw, load<V>(master + i, count));
      }
      value = step(value, bit_cast<V>(signs.from<Wide>(bit)), inputs.factors);
      if constexpr (kHasMaster<F>) {
        if (master) store(master + i, value, count);
      }
      store(weight + i, F::narrow(value), count);
    });
  });
}

// Returns whether an edit was adopted.
template <class F>
bool advance_tensor(const Track& track, const Bits* bits) {
  using T = typename F::Number;
  using V = typename F::Value;
  using Wide = WideOf<F>;
  auto* const weight = static_cast<typename F::Stored*>(track.weight);
  T* const shared = static_cast<T*>(track.shared);
  const Moves<T> moves = moves_of<T>(track);
  typename F::Lanes::template Of<typename Wide::Pattern> edits{};

  each_word(track.numel, [&](int64_t word, auto in_word) HOROSIGN_INLINE_LAMBDA {
    prefetch_after(weight, word);
    prefetch_after(shared, word);
    const auto read = [&](int k) HOROSIGN_INLINE_LAMBDA {
      return moves.is_made[k] ? Signs(bits[k], track.first_word + word) : Signs();
    };
    const Signs words[] = {read(Track::kPlaced), read(Track::kVerdict), read(Track::kLocal)};
    each_vector<V>(in_word, [&](int bit, int count) HOROSIGN_INLINE_LAMBDA {
      const int64_t i = word * kWordBits + bit;
      V signs[Track::kMoves];
      HOROSIGN_UNROLL
      for (int k = 0; k < Track::kMoves; ++k) {
        // Spare lanes repeat the last element, so they take its sign too, or would look edited.
        signs[k] = bit_cast<V>(words[k].template from<Wide>(bit));
        for (int lane = count; lane < kLanes<V>; ++lane) signs[k][lane] = signs[k][count - 1];
      }
      auto raw = load<typename F::Raw>(weight + i, count);
      V value = load<V>(shared + i, count);
      edits |= advance_element<F>(raw, value, signs, moves);
      store(shared + i, value, count);
      store(weight + i, raw, count);
    });
  });
  return F::Lanes::top_bits(edits != 0) != 0;
}

template <class F>
void unpack_tensor(const Slot& slot, Bits bits) {
  using Patterns = typename F::Lanes::template Of<typename F::Pattern>;
  auto* const output = static_cast<typename F::Stored*>(slot.weight);
  each_word(slot.numel, [&](int64_t word, auto in_word) HOROSIGN_INLINE_LAMBDA {
    prefetch_after(output, word);
    const Signs signs(bits, slot.first_word + word);
    each_vector<Patterns>(in_word, [&](int bit, int count) HOROSIGN_INLINE_LAMBDA {
      store(output + word * kWordBits + bit, signs.from<F>(bit), count);
    });
  });
}

// Runs through the sources side by side, so that the output is written once.
template <class F>
void reduce_tensor(const Reduction& reduction) {
  using Stored = typename F::Stored;
  using V = typename F::Value;
  const Reduction r = reduction;  // A copy, which the stores below cannot be taken to change.
  const Reducer<F> reducer(r);

  const auto reduce_vectors = [&](auto how_many, int64_t i, int count) HOROSIGN_INLINE_LAMBDA {
    constexpr int vectors = decltype(how_many)::value;
    V total[vectors];
    const auto read = [&](int source, int j) HOROSIGN_INLINE_LAMBDA {
      const Stored* from = static_cast<const Stored*>(r.sources[source]) + i + j * kLanes<V>;
      return reducer.start(load<typename F::Raw>(from, count));
    };
    HOROSIGN_UNROLL
    for (int j = 0; j < vectors; ++j) total[j] = read(0, j);
    for (int source = 1; source < r.count; ++source) {
      HOROSIGN_UNROLL
      for (int j = 0; j < vectors; ++j) total[j] = reducer.combine(r.op, total[j], read(source, j));
    }
    HOROSIGN_UNROLL
    for (int j = 0; j < vectors; ++j) {
      store(static_cast<Stored*>(r.output) + i + j * kLanes<V>, reducer.finish(total[j]), count);
    }
  };

  // Floats take several vectors at a time, which shares out the branches on op and factors.
  constexpr int kVectors = std::is_integral_v<typename F::Number> ? 1 : 4;
  int64_t i = 0;
  for (; i + kVectors * kLanes<V> <= r.numel; i += kVectors * kLanes<V>) {
    reduce_vectors(Constant<kVectors>{}, i, kLanes<V>);
  }
  for (; i < r.numel; i += kLanes<V>) {
    const int64_t left = r.numel - i;
    reduce_vectors(Constant<1>{}, i, left < kLanes<V> ? static_cast<int>(left) : kLanes<V>);
  }
}

}  // namespace horosign::cpu

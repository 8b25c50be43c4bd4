// What happens to one element in cast, commit and reduce: the only copy, for every CPU path and
// for CUDA. types.h states the arithmetic. `F` is a format from formats.h.
#pragma once

#include "kernels/formats.h"

namespace horosign {

template <Rule kRule>
constexpr int kStates = kRule == Rule::Sign ? 0 : (kRule == Rule::AdamW ? 3 : 1);

// Calls visit(format, rule) with a bucket's dtype and rule as types.
template <class L, class Visitor>
void with_rule(const Bucket& bucket, const char* kernel, Visitor visit) {
  with_float_format<L>(bucket.dtype, kernel, [&](auto format) {
    if (bucket.rule == Rule::Sign) return visit(format, Constant<Rule::Sign>{});
    if (bucket.rule == Rule::Momentum) return visit(format, Constant<Rule::Momentum>{});
    if (bucket.rule == Rule::Carry) return visit(format, Constant<Rule::Carry>{});
    visit(format, Constant<Rule::AdamW>{});
  });
}

// A slot's scalars, each computed in double and rounded once.
template <class T>
struct Factors {
  T beta1, rest1, beta2, rest2, eps, bias1, bias2, lr, decay;
};

template <class T>
HOROSIGN_INLINE Factors<T> factors_of(const Slot& s) {
  return {T(s.beta1), T(1 - s.beta1), T(s.beta2), T(1 - s.beta2), T(s.eps),
          T(s.bias1), T(s.bias2),     T(s.lr),    T(s.decay)};
}

// Rule::Sign needs no arithmetic. Each field holds its answer in the top bit of each element.
template <class V>
struct TopBits {
  V negative, nonzero, nonfinite;
};

// `V` has lanes of the integer `U`, and each lane holds one or more elements. No sum carries from
// one element into the next.
template <class F, class U, class V>
HOROSIGN_INLINE TopBits<V> read_signs(V patterns) {
  using Pattern = typename F::Pattern;
  constexpr U kEach = U(~U{0}) / Pattern(~Pattern{0});
  constexpr U kLow = Pattern(~Pattern{0}) >> 1;
  const V magnitude = patterns & U(kLow * kEach);
  return {patterns, magnitude + U(kLow * kEach), magnitude + U((kLow + 1 - F::kInfinity) * kEach)};
}

template <class V>
struct Update {
  V value;     // What the ballot is the sign of.
  V state[3];  // The new state, before denormals are flushed.
  V poison;    // +0 if the gradient and the new state are finite, else NaN.
};

// The value c + clamp(u, -1, 1), and the carry that its ballot leaves.
template <class T, class V>
HOROSIGN_INLINE V carried(V u, V& c) {
  const V one = splat<V>(T{1});
  const V below = u > one ? one : u;  // In this order, a NaN passes through.
  const V value = c + (below < -one ? -one : below);
  c = value - (value < T{0} ? -one : one);
  return value;
}

// A gradient that is not finite always leaves the new momentum so, even when its factor is 0.
template <class F, Rule kRule, class V, class T>
HOROSIGN_INLINE Update<V> update(V g, const V* state, const Factors<T>& f) {
  if constexpr (kRule == Rule::Carry) {
    V c = state[0];
    const V value = carried<T>(g, c);
    return {value, {c, V{}, V{}}, (g - g) + (c - c)};
  } else if constexpr (kRule == Rule::Momentum) {
    const V m = f.beta2 * state[0] + f.rest2 * g;
    return {f.beta1 * state[0] + f.rest1 * g, {m, V{}, V{}}, m - m};
  } else {
    const V m = f.beta1 * state[0] + f.rest1 * g;
    const V v = f.beta2 * state[1] + f.rest2 * (g * g);
    V c = state[2];
    const V value = carried<T>((m / f.bias1) / (F::Lanes::sqrt(v / f.bias2) + f.eps), c);
    return {value, {m, v, c}, (m - m) + (v - v) + (c - c)};
  }
}

template <class T, class V>
HOROSIGN_INLINE V flush_denormal(V value) {
  constexpr T kTiny = std::numeric_limits<T>::min();
  return ((value < kTiny) & (value > -kTiny)) ? V{} : value;
}

// Turns the signs of up to 64 elements into ballot bits. `used` has a bit for each element.
template <Rule kRule, class W>
HOROSIGN_INLINE void seal(W& negative, W& nonzero, W used, bool zeros_vote_negative) {
  nonzero = kRule == Rule::AdamW || kRule == Rule::Carry ? used : nonzero & used;
  negative = (negative & nonzero) | (zeros_vote_negative ? used & ~nonzero : W{0});
}

// The value that a step starts from: the master, unless the weight was changed behind its back.
template <class F>
HOROSIGN_INLINE typename F::Value reconcile(typename F::Raw weight, typename F::Value master) {
  using U = typename F::Lanes::template Of<uint32_t>;
  const typename F::Value wide = F::widen(weight);
  return bit_cast<U>(F::round(master)) == bit_cast<U>(wide) ? master : wide;
}

template <class V, class T>
HOROSIGN_INLINE V step(V weight, V verdict, const Factors<T>& f) {
  return weight * f.decay - f.lr * verdict;
}

// A Track's moves, each rounded once.
template <class T>
struct Moves {
  T lr[Track::kMoves], decay[Track::kMoves];
  bool is_made[Track::kMoves];
};

template <class T>
HOROSIGN_INLINE Moves<T> moves_of(const Track& track) {
  Moves<T> moves{};
  for (int k = 0; k < Track::kMoves; ++k) {
    moves.lr[k] = T(track.moves[k].lr);
    moves.decay[k] = T(track.moves[k].decay);
    moves.is_made[k] = track.moves[k].lr != 0 || track.moves[k].decay != 1;
  }
  return moves;
}

// Advances `weight` and `shared`, and returns lanes that are not 0 where the weight was edited.
// `signs` holds -1, +0 or +1 for each move, and +0 for one that is not made.
template <class F, class Raw, class V, class T>
HOROSIGN_INLINE auto advance_element(Raw& weight, V& shared, const V* signs,
                                     const Moves<T>& moves) {
  using U = typename F::Lanes::template Of<std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>;
  Factors<T> f[Track::kMoves] = {};
  HOROSIGN_UNROLL
  for (int k = 0; k < Track::kMoves; ++k) f[k].lr = moves.lr[k], f[k].decay = moves.decay[k];
  const V wide = F::widen(weight);
  const V expected = F::round(step(shared, signs[Track::kPlaced], f[Track::kPlaced]));
  const U edit = bit_cast<U>(expected) ^ bit_cast<U>(wide);
  shared = step(edit == 0 ? shared : wide, signs[Track::kVerdict], f[Track::kVerdict]);
  weight = F::narrow(step(shared, signs[Track::kLocal], f[Track::kLocal]));
  return edit;
}

// The three stages of a Reduction: start() each source, combine() them in order, finish().
template <class F>
class Reducer {
  using L = typename F::Lanes;
  using T = typename F::Number;
  using Raw = typename F::Raw;
  using V = typename F::Value;
  static constexpr bool kInteger = std::is_integral_v<T>;
  using Factor = std::conditional_t<kInteger, double, T>;

 public:
  HOROSIGN_INLINE explicit Reducer(const Reduction& r)
      : prescale_(Factor(r.prescale)), postscale_(Factor(r.postscale)), divisor_(r.divisor) {}

  HOROSIGN_INLINE V start(Raw raw) const {
    if (prescale_ == 1) return F::widen(raw);
    if constexpr (kInteger) {
      return L::map(raw, Scale{prescale_, 1});
    } else {
      return F::round(F::widen(raw) * prescale_);
    }
  }

  static HOROSIGN_INLINE V combine(ReduceOp op, V a, V b) {
    if (op == ReduceOp::Min) return ((b < a) | (b != b)) ? b : a;
    if (op == ReduceOp::Max) return ((b > a) | (b != b)) ? b : a;
    if constexpr (kInteger) {
      // Unsigned arithmetic wraps. The 1u keeps a lone short from being promoted to a signed int.
      using U = typename L::template Of<std::make_unsigned_t<T>>;
      const U x = bit_cast<U>(a), y = bit_cast<U>(b);
      return bit_cast<V>(op == ReduceOp::Sum ? U(x + y) : U(1u * x * y));
    } else {
      return op == ReduceOp::Sum ? a + b : a * b;
    }
  }

  HOROSIGN_INLINE Raw finish(V total) const {
    if (postscale_ == 1 && divisor_ == 1) return F::narrow(total);
    if constexpr (kInteger) {
      if (postscale_ == 1) return L::map(total, Divide{divisor_});
      return L::map(total, Scale{postscale_, divisor_});
    } else {
      const V scaled = F::round(total) * postscale_;
      return F::narrow(divisor_ == 1 ? scaled : scaled / T(divisor_));
    }
  }

 private:
  struct Scale {
    double factor;
    int divisor;

    HOROSIGN_INLINE T operator()(T element) const {
      constexpr T kLeast = std::numeric_limits<T>::min(), kMost = std::numeric_limits<T>::max();
      double scaled = static_cast<double>(element) * factor;
      if (divisor != 1) scaled /= divisor;
      if (scaled >= static_cast<double>(kMost)) return kMost;
      if (scaled <= static_cast<double>(kLeast)) return kLeast;
      return scaled == scaled ? static_cast<T>(scaled) : T{0};
    }
  };

  struct Divide {
    int divisor;

    HOROSIGN_INLINE T operator()(T element) const { return static_cast<T>(element / divisor); }
  };

  Factor prescale_, postscale_;
  int divisor_;
};

}  // namespace horosign

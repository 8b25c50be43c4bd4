// What happens to one element in measure and outer_step: the only copy, for every CPU path and for
// CUDA. types.h states the arithmetic. `F` is a format from formats.h.
#pragma once

#include "kernels/codes.h"
#include "kernels/rules.h"

namespace horosign {

// A rank's own weight. `master` counts only if it `has_master`.
template <class F>
HOROSIGN_INLINE typename F::Value own_weight(typename F::Raw weight, typename F::Value master,
                                             bool has_master) {
  if constexpr (kHasMaster<F>) {
    if (has_master) return reconcile<F>(weight, master);
  }
  return F::widen(weight);
}

// An OuterStep's scalars, each rounded once.
template <class T>
struct OuterFactors {
  T voters, lr, momentum;
};

template <class T>
HOROSIGN_INLINE OuterFactors<T> factors_of(const OuterStep& step) {
  return {T(step.voters ? step.voters : 1), T(step.lr), T(step.momentum)};
}

// From the sum of the ballots and this rank's `ballot`. Without momentum, `m` is left alone.
template <class V, class T>
HOROSIGN_INLINE void outer_element(V& own, V& shared, V& m, bool has_momentum, V sum, V ballot,
                                   const OuterFactors<T>& f) {
  V direction = sum / f.voters;
  if (has_momentum) {
    m = flush_denormal<T>(f.momentum * m + direction);
    direction = direction + f.momentum * m;
  }
  const V move = f.lr * direction;
  shared = shared - move;
  own = own + (ballot - move);
}

// The weight after a step that settles.
template <class V, class T>
HOROSIGN_INLINE V settled(V shared, V sum, const OuterFactors<T>& f) {
  return shared - sum / f.voters;
}

}  // namespace horosign

// Shares a pass over one tensor among a Team's threads. No word of a result depends on another.
#pragma once

#include "kernels/cpu/exact_mode.h"
#include "kernels/cpu/passes.h"

namespace horosign::cpu {

// Fewer take less time than waking a thread does.
constexpr int64_t kLeastWordsOfAPiece = 512;

template <class T, class Any>
HOROSIGN_INLINE void skip(Any*& array, int64_t elements) {
  using Element = std::conditional_t<std::is_const_v<Any>, const T, T>;
  if (array) array = static_cast<Element*>(array) + elements;
}

// Moves a row's arrays on by so many elements.
template <class F>
HOROSIGN_INLINE void skip_in(Slot& slot, int64_t elements) {
  skip<typename F::Stored>(slot.gradient, elements);
  skip<typename F::Stored>(slot.weight, elements);
  skip<float>(slot.master, elements);
  for (void*& state : slot.state) skip<typename F::Number>(state, elements);
}

template <class F>
HOROSIGN_INLINE void skip_in(Track& track, int64_t elements) {
  skip<typename F::Stored>(track.weight, elements);
  skip<typename F::Number>(track.shared, elements);
}

template <class F>
HOROSIGN_INLINE void skip_in(Stretch& stretch, int64_t elements) {
  skip<typename F::Stored>(stretch.weight, elements);
  skip<float>(stretch.master, elements);
  skip<typename F::Number>(stretch.shared, elements);
  skip<typename F::Number>(stretch.momentum, elements);
}

// Calls `pass` on pieces of each row, in exact mode, and sets flags[i] to 1 if it returned true for
// a piece of row i. Rows take turns, so tensors that share memory end as they do on one thread.
template <class F, class Row, class Pass>
void each_row(const Row* rows, int64_t count, Stream stream, int32_t* flags, Pass pass) {
  struct Work {
    const Row& row;
    Pass& pass;
    int64_t each, next;  // In words.
    int32_t flag;
  };
  const auto take_pieces = [](void* shared) {
    Work& work = *static_cast<Work*>(shared);
    const ExactMode exact;
    for (;;) {
      const int64_t word = __atomic_fetch_add(&work.next, work.each, __ATOMIC_RELAXED);
      const int64_t left = work.row.numel - word * kWordBits;
      if (left <= 0) return;
      Row piece = work.row;
      skip_in<F>(piece, word * kWordBits);
      piece.first_word += word;
      piece.numel = left < work.each * kWordBits ? left : work.each * kWordBits;
      if (work.pass(piece)) __atomic_store_n(&work.flag, 1, __ATOMIC_RELAXED);
    }
  };
  const auto* team = static_cast<const Team*>(stream);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t words = rows[i].numel / kWordBits + 1, most = words / kLeastWordsOfAPiece;
    const int64_t pieces = !team || !most ? 1 : most < team->threads ? most : team->threads;
    Work work{rows[i], pass, (words + pieces - 1) / pieces, 0, 0};
    if (pieces > 1) {
      team->run(take_pieces, &work, team->threads, 0);
    } else {
      take_pieces(&work);
    }
    if (work.flag && flags) flags[i] = 1;
  }
}

}  // namespace horosign::cpu

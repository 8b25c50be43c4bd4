// How a GPU thread reaches memory: a group of neighbouring elements, in loads of up to 16 bytes.
#pragma once

#include "kernels/formats.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define HOROSIGN_ROLLED _Pragma("unroll 1")
#else
#define HOROSIGN_ROLLED
#endif

namespace horosign::cuda {

constexpr int kThreads = 256;  // In a block.
constexpr int kGroup = 8;      // Elements that a thread takes at a time: one byte of a plane.

struct ThreadLanes : ScalarLanes {
  static HOROSIGN_INLINE float from_half(uint16_t half) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(half));
#else
    return ScalarLanes::from_half(half);
#endif
  }

  static HOROSIGN_INLINE uint16_t to_half(float value) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(value));
#else
    return ScalarLanes::to_half(value);
#endif
  }
};

template <class T, int kCount = kGroup>
struct Group {
  T at[kCount];
};

// What one load or store instruction moves. The host has it too, so that a sanitizer there sees
// any access that a GPU would refuse as misaligned.
#ifdef __CUDACC__
using Chunk = uint4;
#else
struct __attribute__((aligned(16), may_alias)) Chunk {
  uint32_t x, y, z, w;
};
#endif

HOROSIGN_INLINE void store_chunk(Chunk* to, Chunk chunk) {
#ifdef __CUDA_ARCH__
  __stwb(to, chunk);  // An ordinary store, but one that nvcc cannot split into four.
#else
  *to = chunk;
#endif
}

HOROSIGN_INLINE bool aligned(const void* address, size_t bytes = sizeof(Chunk)) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// How many of the `kCount` elements from `first` exist.
template <int kCount = kGroup>
HOROSIGN_INLINE int count_from(int64_t first, int64_t numel) {
  const int64_t left = numel - first;
  return left >= kCount ? kCount : (left > 0 ? static_cast<int>(left) : 0);
}

template <int kCount, class T>
HOROSIGN_INLINE Group<T, kCount> load_aligned(const T* from) {
  constexpr int kChunks = sizeof(Group<T, kCount>) / sizeof(Chunk);
  Group<Chunk, kChunks> chunks;
  HOROSIGN_UNROLL
  for (int i = 0; i < kChunks; ++i) chunks.at[i] = reinterpret_cast<const Chunk*>(from)[i];
  return bit_cast<Group<T, kCount>>(chunks);
}

// Loads `count` elements, at least one. Spare places repeat the first, so they hold nothing new.
// Every index below is a constant once unrolled, which keeps a group in registers.
template <int kCount = kGroup, class T>
HOROSIGN_INLINE Group<T, kCount> load(const T* from, int count) {
  if (count == kCount && aligned(from)) return load_aligned<kCount>(from);
  Group<T, kCount> group;
  group.at[0] = from[0];
  HOROSIGN_UNROLL
  for (int i = 1; i < kCount; ++i) group.at[i] = i < count ? from[i] : group.at[0];
  return group;
}

template <int kCount, class T>
HOROSIGN_INLINE void store(T* to, const Group<T, kCount>& group, int count) {
  if (count == kCount && aligned(to)) {
    constexpr int kChunks = sizeof group / sizeof(Chunk);
    const auto chunks = bit_cast<Group<Chunk, kChunks>>(group);
    HOROSIGN_UNROLL
    for (int i = 0; i < kChunks; ++i) store_chunk(reinterpret_cast<Chunk*>(to) + i, chunks.at[i]);
    return;
  }
  HOROSIGN_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (i < count) to[i] = group.at[i];
  }
}

// The row of a table that owns `block`: the last that starts at or before it. All threads of a
// block take the same steps, so each load is one broadcast.
template <class Row>
HOROSIGN_INLINE const Row& row_of(const Row* rows, int count, int64_t block) {
  int low = 0;
  while (count > 1) {
    const int half = count / 2;
    if (rows[low + half].first_block <= block) low += half;
    count -= half;
  }
  return rows[low];
}

}  // namespace horosign::cuda

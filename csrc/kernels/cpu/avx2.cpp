// Compiled with -mavx2 -mf16c. It must define no symbol that another file could also define.
#include <immintrin.h>

#include "kernels/cpu/paths.h"
#include "kernels/cpu/vector_kernels.h"

namespace horosign::cpu {
namespace {

struct Avx2 : VectorLanes<Avx2, 32> {
  static HOROSIGN_INLINE Of<uint32_t> extend(Shorts bits) {
    return bit_cast<Of<uint32_t>>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(bits)));
  }

  static HOROSIGN_INLINE Shorts truncate(Of<uint32_t> bits) {
    const auto all = bit_cast<__m256i>(bits);
    return bit_cast<Shorts>(_mm_packus_epi32(low_half(all), high_half(all)));
  }

  static HOROSIGN_INLINE Of<float> from_half(Shorts half) {
    return _mm256_cvtph_ps(bit_cast<__m128i>(half));
  }

  static HOROSIGN_INLINE Shorts to_half(Of<float> value) {
    return bit_cast<Shorts>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }

  static HOROSIGN_INLINE Of<float> sqrt(Of<float> value) { return _mm256_sqrt_ps(value); }
  static HOROSIGN_INLINE Of<double> sqrt(Of<double> value) { return _mm256_sqrt_pd(value); }

  template <class V>
  static HOROSIGN_INLINE Word top_bits(V lanes) {
    if constexpr (sizeof(lanes[0]) == 2) {
      const auto all = bit_cast<__m256i>(lanes);
      return static_cast<uint32_t>(
          _mm_movemask_epi8(_mm_packs_epi16(low_half(all), high_half(all))));
    } else if constexpr (sizeof(lanes[0]) == 4) {
      return static_cast<uint32_t>(_mm256_movemask_ps(bit_cast<__m256>(lanes)));
    } else {
      return static_cast<uint32_t>(_mm256_movemask_pd(bit_cast<__m256d>(lanes)));
    }
  }

 private:
  static HOROSIGN_INLINE __m128i low_half(__m256i all) { return _mm256_castsi256_si128(all); }
  static HOROSIGN_INLINE __m128i high_half(__m256i all) { return _mm256_extracti128_si256(all, 1); }
};

}  // namespace

const Kernels& avx2_kernels() { return VectorKernels<Avx2>::instance(); }

}  // namespace horosign::cpu

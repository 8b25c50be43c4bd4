// Compiled for AVX-512 F, BW, DQ and VL. It must define no symbol that another file could also
// define.
#include <immintrin.h>

#include "kernels/cpu/paths.h"
#include "kernels/cpu/vector_kernels.h"

namespace horosign::cpu {
namespace {

// The intrinsics are the masked ones, since GCC 12 warns of an uninitialized value in the others.
struct Avx512 : VectorLanes<Avx512, 64> {
  static HOROSIGN_INLINE Of<uint32_t> extend(Shorts bits) {
    return bit_cast<Of<uint32_t>>(_mm512_maskz_cvtepu16_epi32(kAll, bit_cast<__m256i>(bits)));
  }

  static HOROSIGN_INLINE Shorts truncate(Of<uint32_t> bits) {
    return bit_cast<Shorts>(_mm512_maskz_cvtepi32_epi16(kAll, bit_cast<__m512i>(bits)));
  }

  static HOROSIGN_INLINE Of<float> from_half(Shorts half) {
    return _mm512_maskz_cvtph_ps(kAll, bit_cast<__m256i>(half));
  }

  static HOROSIGN_INLINE Shorts to_half(Of<float> value) {
    return bit_cast<Shorts>(_mm512_maskz_cvtps_ph(kAll, value, _MM_FROUND_TO_NEAREST_INT));
  }

  static HOROSIGN_INLINE Of<float> sqrt(Of<float> value) {
    return _mm512_maskz_sqrt_ps(kAll, value);
  }

  static HOROSIGN_INLINE Of<double> sqrt(Of<double> value) {
    return _mm512_maskz_sqrt_pd(static_cast<__mmask8>(kAll), value);
  }

  template <class T>
  static HOROSIGN_INLINE Of<T> mask(Word bits) {
    if constexpr (sizeof(T) == 4) {
      return bit_cast<Of<T>>(_mm512_movm_epi32(static_cast<__mmask16>(bits)));
    } else {
      return bit_cast<Of<T>>(_mm512_movm_epi64(static_cast<__mmask8>(bits)));
    }
  }

  template <class V>
  static HOROSIGN_INLINE Word top_bits(V lanes) {
    if constexpr (sizeof(lanes[0]) == 2) {
      return _mm512_movepi16_mask(bit_cast<__m512i>(lanes));
    } else if constexpr (sizeof(lanes[0]) == 4) {
      return _mm512_movepi32_mask(bit_cast<__m512i>(lanes));
    } else {
      return _mm512_movepi64_mask(bit_cast<__m512i>(lanes));
    }
  }

 private:
  static constexpr __mmask16 kAll = 0xffff;
};

// Only cast and commit have enough arithmetic to gain from the width. The rest are AVX2's.
class Avx512Kernels final : public RuleKernels<Avx512> {
 public:
  void advance(const Tracks& tracks, int32_t* edited, Stream team) const override {
    rest_.advance(tracks, edited, team);
  }

  void measure(const Distances& distances, void* ballot, int32_t* nonfinite,
               Stream team) const override {
    rest_.measure(distances, ballot, nonfinite, team);
  }

  void outer_step(const Distances& distances, const OuterStep& step, Stream team) const override {
    rest_.outer_step(distances, step, team);
  }

  void unpack(const Bucket& bucket, Bits bits, Stream team) const override {
    rest_.unpack(bucket, bits, team);
  }

  void tally(const Tally& tally, Stream team) const override { rest_.tally(tally, team); }

  void count(const Bits* ballots, int voters, int64_t numel, int32_t* sums,
             Stream team) const override {
    rest_.count(ballots, voters, numel, sums, team);
  }

  void compare(Bits ballot, Bits verdict, int64_t words, int64_t* counts,
               Stream team) const override {
    rest_.compare(ballot, verdict, words, counts, team);
  }

  void reduce(const Reduction& reduction, Stream team) const override {
    rest_.reduce(reduction, team);
  }

  void copy(const Copy* copies, int64_t count, Stream team) const override {
    rest_.copy(copies, count, team);
  }

 private:
  const Kernels& rest_ = avx2_kernels();
};

}  // namespace

const Kernels& avx512_kernels() {
  static const Kernels* const kernels = new Avx512Kernels;  // Never destroyed, as on other paths.
  return *kernels;
}

}  // namespace horosign::cpu

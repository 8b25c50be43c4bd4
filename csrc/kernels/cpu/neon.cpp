#include <arm_neon.h>

#include "kernels/cpu/paths.h"
#include "kernels/cpu/vector_kernels.h"

namespace horosign::cpu {
namespace {

struct Neon : VectorLanes<Neon, 16> {
  static HOROSIGN_INLINE Of<uint32_t> extend(Shorts bits) { return vmovl_u16(bits); }
  static HOROSIGN_INLINE Shorts truncate(Of<uint32_t> bits) { return vmovn_u32(bits); }

  static HOROSIGN_INLINE Of<float> from_half(Shorts half) {
    return vcvt_f32_f16(vreinterpret_f16_u16(half));
  }

  static HOROSIGN_INLINE Shorts to_half(Of<float> value) {
    return vreinterpret_u16_f16(vcvt_f16_f32(value));
  }

  static HOROSIGN_INLINE Of<float> sqrt(Of<float> value) { return vsqrtq_f32(value); }
  static HOROSIGN_INLINE Of<double> sqrt(Of<double> value) { return vsqrtq_f64(value); }

  // Gives each negative lane its place value, and adds across the lanes.
  template <class V>
  static HOROSIGN_INLINE Word top_bits(V lanes) {
    if constexpr (sizeof(lanes[0]) == 2) {
      const uint16x8_t places = {1, 2, 4, 8, 16, 32, 64, 128};
      return vaddvq_u16(vcltzq_s16(bit_cast<int16x8_t>(lanes)) & places);
    } else if constexpr (sizeof(lanes[0]) == 4) {
      return vaddvq_u32(vcltzq_s32(bit_cast<int32x4_t>(lanes)) & uint32x4_t{1, 2, 4, 8});
    } else {
      return vaddvq_u64(vcltzq_s64(bit_cast<int64x2_t>(lanes)) & uint64x2_t{1, 2});
    }
  }
};

}  // namespace

const Kernels& neon_kernels() { return VectorKernels<Neon>::instance(); }

}  // namespace horosign::cpu

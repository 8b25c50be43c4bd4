// How each dtype is stored and converted, for one element or for a vector of them.
//
// Shared code is written over a `Lanes` class: ScalarLanes below for a GPU thread, or one of the
// vector layers in cpu/. It uses only operators that scalars and the compiler's vectors both have.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels/refusals.h"
#include "kernels/types.h"

// Always inlined: a copy compiled for AVX2 must never be the one that the linker keeps.
#ifdef __CUDACC__
#define HOROSIGN_INLINE __host__ __device__ __forceinline__
#define HOROSIGN_UNROLL _Pragma("unroll")
#else
#define HOROSIGN_INLINE inline __attribute__((always_inline))
#define HOROSIGN_UNROLL _Pragma("GCC unroll 32")
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "ballots are little-endian words");

namespace horosign {

template <class To, class From>
HOROSIGN_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// `value` in every lane. Subtracting keeps the sign of a zero, which adding would not.
template <class V, class T>
HOROSIGN_INLINE V splat(T value) {
  return value - V{};
}

// fp16 conversions for processors that have none. `L` is the layer that inherits them.
template <class L>
struct SoftHalf {
  template <class Shorts>
  static HOROSIGN_INLINE auto from_half(Shorts half) {
    using U = typename L::template Of<uint32_t>;
    using V = typename L::template Of<float>;
    const U bits = L::extend(half);
    const U exponent = bits & 0x7c00u;
    const U normal = ((bits & 0x7fffu) << 13) + (112u << 23);
    const U denormal = bit_cast<U>(bit_cast<V>(normal + (1u << 23)) - 0x1p-14f);
    const U magnitude = exponent == 0x7c00u ? normal + (112u << 23)
                        : exponent == 0u    ? denormal
                                            : normal;
    return bit_cast<V>(magnitude | (bits & 0x8000u) << 16);
  }

  template <class V>
  static HOROSIGN_INLINE auto to_half(V value) {
    using U = typename L::template Of<uint32_t>;
    const U bits = bit_cast<U>(value) & 0x7fffffffu;
    const V size = bit_cast<V>(bits);
    const U normal = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
    // The last place of 0.5 is fp16's smallest denormal, so the addition does the rounding.
    const U denormal = bit_cast<U>(size + 0.5f) - (126u << 23);
    const U beyond = size == size ? splat<U>(0x7c00u) : splat<U>(0x7e00u);
    const U magnitude = size < 0x1p-14f ? denormal : size < 0x1p16f ? normal : beyond;
    return L::truncate(magnitude | (bit_cast<U>(value) >> 16 & 0x8000u));
  }
};

struct ScalarLanes : SoftHalf<ScalarLanes> {
  template <class T>
  using Of = T;
  using Shorts = uint16_t;  // As many 16-bit lanes as Of<float> has.

  static HOROSIGN_INLINE uint32_t extend(uint16_t bits) { return bits; }
  static HOROSIGN_INLINE uint16_t truncate(uint32_t bits) { return static_cast<uint16_t>(bits); }
  static HOROSIGN_INLINE float sqrt(float value) { return ::sqrtf(value); }
  static HOROSIGN_INLINE double sqrt(double value) { return ::sqrt(value); }

  template <class T, class Function>
  static HOROSIGN_INLINE T map(T value, Function function) {
    return function(value);
  }
};

// A format names what memory holds (`Stored`; lanes of it are `Raw`) and what arithmetic uses
// (`Number`; lanes of it are `Value`), and converts between the two, to nearest and ties to even.
// round() is widen(narrow()). Floats also give their bits as an integer (`Pattern`), and two
// patterns.
template <class L, class T>
struct Plain {
  using Lanes = L;
  using Stored = T;
  using Number = T;
  using Raw = typename L::template Of<T>;
  using Value = Raw;

  static HOROSIGN_INLINE Value widen(Raw raw) { return raw; }
  static HOROSIGN_INLINE Raw narrow(Value value) { return value; }
  static HOROSIGN_INLINE Value round(Value value) { return value; }
};

template <class L>
struct Float32 : Plain<L, float> {
  using Pattern = uint32_t;
  static constexpr Pattern kOne = 0x3f800000u, kInfinity = 0x7f800000u;
};

template <class L>
struct Float64 : Plain<L, double> {
  using Pattern = uint64_t;
  static constexpr Pattern kOne = 0x3ff0000000000000u, kInfinity = 0x7ff0000000000000u;
};

template <class L>
struct ShortFloat {
  using Lanes = L;
  using Stored = uint16_t;
  using Pattern = uint16_t;
  using Number = float;
  using Raw = typename L::Shorts;
  using Value = typename L::template Of<float>;
};

template <class L>
struct Float16 : ShortFloat<L> {
  using typename ShortFloat<L>::Raw;
  using typename ShortFloat<L>::Value;
  static constexpr uint16_t kOne = 0x3c00, kInfinity = 0x7c00;

  static HOROSIGN_INLINE Value widen(Raw raw) { return L::from_half(raw); }
  static HOROSIGN_INLINE Raw narrow(Value value) { return L::to_half(value); }
  static HOROSIGN_INLINE Value round(Value value) { return widen(narrow(value)); }
};

template <class L>
struct BFloat16 : ShortFloat<L> {
  using typename ShortFloat<L>::Raw;
  using typename ShortFloat<L>::Value;
  static constexpr uint16_t kOne = 0x3f80, kInfinity = 0x7f80;

  static HOROSIGN_INLINE Value widen(Raw raw) { return bit_cast<Value>(L::extend(raw) << 16); }
  static HOROSIGN_INLINE Raw narrow(Value value) { return L::truncate(nearest(value) >> 16); }
  static HOROSIGN_INLINE Value round(Value value) {
    return bit_cast<Value>(nearest(value) & 0xffff0000u);
  }

 private:
  using U = typename L::template Of<uint32_t>;

  // The result is the upper half of each lane. A NaN becomes all ones, which is a NaN too.
  static HOROSIGN_INLINE U nearest(Value value) {
    const U bits = bit_cast<U>(value);
    return value != value ? ~U{} : bits + 0x7fffu + (bits >> 16 & 1u);
  }
};

template <class F>
constexpr bool kHasMaster = sizeof(typename F::Stored) < sizeof(typename F::Number);

// These call `visit` with an object whose type stands for a value known only at run time.
template <class L, class Visitor>
void with_float_format(DType dtype, const char* kernel, Visitor visit) {
  if (dtype == DType::Float32) return visit(Float32<L>{});
  if (dtype == DType::Float16) return visit(Float16<L>{});
  if (dtype == DType::BFloat16) return visit(BFloat16<L>{});
  if (dtype == DType::Float64) return visit(Float64<L>{});
  refuse_dtype(dtype, kernel);
}

template <class L, class Visitor>
void with_format(DType dtype, const char* kernel, Visitor visit) {
  if (dtype == DType::UInt8) return visit(Plain<L, uint8_t>{});
  if (dtype == DType::Int8) return visit(Plain<L, int8_t>{});
  if (dtype == DType::Int16) return visit(Plain<L, int16_t>{});
  if (dtype == DType::Int32) return visit(Plain<L, int32_t>{});
  if (dtype == DType::Int64) return visit(Plain<L, int64_t>{});
  with_float_format<L>(dtype, kernel, visit);
}

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

}  // namespace horosign

// Keeps a thread's floating-point settings out of the kernels' results.
#pragma once

#include "kernels/formats.h"

namespace horosign::cpu {

// While one lives, the thread rounds to nearest and keeps denormals. Without it,
// torch.set_flush_denormal or a library built with -ffast-math would change one rank's bits.
class ExactMode {
 public:
  HOROSIGN_INLINE ExactMode() : saved_(read()) {
    if (saved_ & kInexact) write(saved_ & ~kInexact);
  }
  HOROSIGN_INLINE ~ExactMode() {
    if (saved_ & kInexact) write(saved_);
  }
  ExactMode(const ExactMode&) = delete;
  ExactMode& operator=(const ExactMode&) = delete;

 private:
#if defined(__x86_64__)
  using Control = uint32_t;
  static constexpr Control kInexact =
      0xe040;  // MXCSR: flush to zero, rounding, denormals are zero.
  static HOROSIGN_INLINE Control read() { return __builtin_ia32_stmxcsr(); }
  static HOROSIGN_INLINE void write(Control bits) {
    asm volatile("ldmxcsr %0" : : "m"(bits) : "memory");
  }
#elif defined(__aarch64__)
  using Control = uint64_t;
  static constexpr Control kInexact = 0x01c00000;  // FPCR: flush to zero, rounding.
  static HOROSIGN_INLINE Control read() {
    Control bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static HOROSIGN_INLINE void write(Control bits) {
    asm volatile("msr fpcr, %0" : : "r"(bits) : "memory");
  }
#else
  using Control = int;
  static constexpr Control kInexact = 0;  // torch can flush denormals only on the two above.
  static HOROSIGN_INLINE Control read() { return 0; }
  static HOROSIGN_INLINE void write(Control) {}
#endif

  Control saved_;
};

}  // namespace horosign::cpu

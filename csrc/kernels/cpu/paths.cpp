#include "kernels/cpu/paths.h"

#include <stdexcept>

#ifdef HOROSIGN_X86
#include <cpuid.h>
#endif

namespace horosign {
namespace {

struct Path {
  const char* name;
  bool (*runs_here)();
  const Kernels& (*kernels)();
};

bool always() { return true; }

#ifdef HOROSIGN_X86
bool has_avx2() {
  static const bool has = [] {  // Asked once: a virtual machine traps every cpuid.
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  }();
  return has;
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

constexpr Path kPaths[] = {
#ifdef HOROSIGN_X86
    {"avx512", has_avx512, cpu::avx512_kernels},
    {"avx2", has_avx2, cpu::avx2_kernels},
#endif
#ifdef HOROSIGN_NEON
    {"neon", always, cpu::neon_kernels},
#endif
    {"portable", always, cpu::portable_kernels},
};

}  // namespace

std::vector<std::string> cpu_paths() {
  std::vector<std::string> names;
  for (const Path& path : kPaths) {
    if (path.runs_here()) names.emplace_back(path.name);
  }
  return names;
}

const Kernels& cpu_kernels(const std::string& name) {
  for (const Path& path : kPaths) {
    if (name == path.name && path.runs_here()) return path.kernels();
  }
  std::string choices;
  for (const std::string& choice : cpu_paths()) choices += (choices.empty() ? "" : ", ") + choice;
  throw std::invalid_argument("there is no CPU path '" + name + "' here; use one of: " + choices);
}

}  // namespace horosign

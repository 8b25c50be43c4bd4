#include "kernels/refusals.h"

#include <stdexcept>
#include <string>

namespace horosign {

void refuse_dtype(DType dtype, const char* kernel) {
  throw std::invalid_argument(std::string("the kernel '") + kernel + "' does not take dtype " +
                              std::to_string(static_cast<int>(dtype)));
}

void check_code(Code code) {
  if (code == Code::Compact || code == Code::Whole || code == Code::Fine) return;
  throw std::invalid_argument("a ballot has no code " + std::to_string(static_cast<int>(code)));
}

void check_voters(int voters) {
  if (voters >= 1 && voters <= kMaxVoters) return;
  throw std::invalid_argument("a vote takes 1 to " + std::to_string(kMaxVoters) + " ballots, not " +
                              std::to_string(voters));
}

void check_reduction(const Reduction& reduction) {
  if (reduction.count >= 1 && reduction.divisor >= 1) return;
  throw std::invalid_argument("a reduction needs a source and a positive divisor");
}

}  // namespace horosign

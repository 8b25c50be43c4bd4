#include "target.h"

Target open_target(const std::string& name) { return {horosign::cpu_kernels(name)}; }

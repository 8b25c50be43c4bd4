#include "check.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

#include "kernels/cpu/paths.h"

namespace horosign::testing {
namespace {

std::map<std::string, void (*)()>& all_tests() {
  static std::map<std::string, void (*)()> tests;
  return tests;
}

}  // namespace

void fail(const std::string& what) {
  std::fprintf(stderr, "%s\n", what.c_str());
  std::_Exit(1);
}

bool add_test(const char* name, void (*test)()) { return all_tests().emplace(name, test).second; }

void await(const std::function<bool()>& condition, const char* what) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    CHECK_THAT(std::chrono::steady_clock::now() < deadline, std::string("Waited for ") + what);
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

long setting(const char* name, long usual) {
  const char* value = std::getenv(name);
  return value ? std::stol(value) : usual;
}

}  // namespace horosign::testing

int main(int count, char** arguments) {
  const auto& tests = horosign::testing::all_tests();
  if (count == 2 && tests.count(arguments[1])) {
    // Made before any thread starts, since ThreadSanitizer cannot see the guard of a static in
    // code that it has not instrumented.
    horosign::cpu::portable_kernels();
    tests.at(arguments[1])();
    return 0;
  }
  std::fprintf(stderr, "Name one test:\n");
  for (const auto& [name, test] : tests) std::fprintf(stderr, "  %s\n", name.c_str());
  return 2;
}

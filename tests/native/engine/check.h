// As much of a test framework as these tests need. `PROGRAM NAME` runs one test.
#pragma once

#include <chrono>
#include <functional>
#include <string>

namespace horosign::testing {

// Ends the process, from any thread: the other ranks would wait for this one.
[[noreturn]] void fail(const std::string& what);
bool add_test(const char* name, void (*test)());
// Waits for `condition`, and fails if it has not come within a minute.
void await(const std::function<bool()>& condition, const char* what);
// The environment variable of that name, or `usual`.
long setting(const char* name, long usual);

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

}  // namespace horosign::testing

#define TEST(name)                                 \
  void name();                                     \
  const bool name##_added = add_test(#name, name); \
  void name()

#define CHECK_THAT(condition, detail)                                                \
  ((condition) ? void()                                                              \
               : ::horosign::testing::fail(__FILE__ ":" + std::to_string(__LINE__) + \
                                           ": " #condition " is false. " + (detail)))

#define CHECK(condition) CHECK_THAT(condition, "")
#define AWAIT(condition) await([&] { return condition; }, #condition)

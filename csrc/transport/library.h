// Functions of a shared library that is found at run time and never linked.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace horosign {

// The library stays loaded for the life of the process, since its own threads may outlive us.
class Library {
 public:
  Library(std::string path, int flags)
      : path_(std::move(path)), handle_(dlopen(path_.c_str(), RTLD_LAZY | flags)) {
    if (!handle_) fail("cannot open " + path_);
  }

  template <typename Function>
  void find(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
    if (!function) fail(std::string("cannot find ") + name + " through " + path_);
  }

 private:
  [[noreturn]] static void fail(const std::string& what) {
    const char* cause = dlerror();
    throw std::runtime_error(what + ": " + (cause ? cause : "it is not loaded"));
  }

  std::string path_;
  void* handle_;
};

}  // namespace horosign

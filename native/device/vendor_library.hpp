#pragma once

#include <cstdint>
#include <string>

#include "base/status.hpp"

namespace ferry {

// A vendor's shared library. It is never unloaded, since its threads and memory outlive our use.
class VendorLibrary {
 public:
  struct Identity {
    const char* file;
    const char* how_to_get;
    const char* count_call = "";
    const char* visibility_variable = "";
  };

  static bool is_loaded(const Identity& identity);
  explicit VendorLibrary(const Identity& identity);

  // Null if this version of the library lacks the symbol.
  void* find(const char* symbol) const;
  [[noreturn]] void fail(const char* call, const std::string& cause, const char* remedy,
                         Code code = Code::kUnavailable) const;

 private:
  const Identity& identity_;
  void* handle_;
};

// A function of the library. A missing function is an error only when called, so older versions do
// what they can.
template <class Signature>
class VendorCall;

template <class Result, class... Arguments>
class VendorCall<Result(Arguments...)> {
 public:
  VendorCall(const VendorLibrary& library, const char* name)
      : library_(library),
        name_(name),
        function_(reinterpret_cast<Result (*)(Arguments...)>(library.find(name))) {}

  const char* name() const { return name_; }
  explicit operator bool() const { return function_ != nullptr; }

  Result operator()(Arguments... arguments) const {
    if (function_ == nullptr) library_.fail(name_, "this version lacks it", "upgrade the library");
    return function_(arguments...);
  }

 private:
  const VendorLibrary& library_;
  const char* name_;
  Result (*function_)(Arguments...);
};

// Goes up whenever the process loads a library, and is never 0.
uint64_t libraries_loaded();

}  // namespace ferry

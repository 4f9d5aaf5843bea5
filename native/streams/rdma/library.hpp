#pragma once

#include "device/vendor_library.hpp"
#include "streams/rdma/verbs_abi.hpp"

namespace ferry::verbs {

struct Library {
  explicit Library(const VendorLibrary::Identity& identity) : file(identity) {}

  VendorLibrary file;
#define X(name, signature) VendorCall<signature> name{file, #name};
  FERRY_VERBS_CALLS(X)
#undef X
};

// Loads libibverbs on first use. Throws kUnavailable with the remedy.
const Library& library();

// Throws kUnavailable for a call that has failed with this errno.
[[noreturn]] void fail(const char* call, int number = errno);

// What `ulimit -l` lets this process pin, or UINT64_MAX.
uint64_t locked_memory_limit();

}  // namespace ferry::verbs

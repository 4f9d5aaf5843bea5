#pragma once

// The part of NVIDIA's libcufile that we call. The test double checks it against the real header.

#include <cstddef>
#include <cstdint>

namespace ferry::cufile {

inline constexpr int kOpaqueDescriptor = 1;
inline constexpr int kInvalidMappingRange = 5017;
inline constexpr int kInvalidValue = 5022;
inline constexpr int kHandleNotRegistered = 5027;

struct Result {
  int error;
  int cuda_error;
};

struct Description {
  int type = kOpaqueDescriptor;
  alignas(void*) int fd;
  const void* operations = nullptr;
};

struct Properties {
  uint64_t limits[3];
  uint32_t supported_storage;  // One bit for each kind.
  uint32_t rest[57];           // With room for later versions.
};

}  // namespace ferry::cufile

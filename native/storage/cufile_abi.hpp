#pragma once

// The part of NVIDIA's libcufile that we call. The test double checks it against the real header.

#include <cstddef>
#include <cstdint>

namespace ferry::cufile {

inline constexpr int kOpaqueDescriptor = 1;
inline constexpr int kInvalidMappingRange = 5017;
inline constexpr int kInvalidValue = 5022;
inline constexpr int kHandleNotRegistered = 5027;
// What the stock settings allow.
inline constexpr unsigned kMaxBatchRequests = 128;
inline constexpr uint64_t kMaxRequestBytes = 16 << 20;
inline constexpr int kBatchMode = 1;
inline constexpr int kRead = 0;
inline constexpr int kWrite = 1;
inline constexpr int kComplete = 0x10;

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
  uint32_t flags_and_sizes[5];
  uint32_t max_batch_requests;
  uint32_t rest[51];  // With room for later versions.
};

struct BatchRequest {
  int mode = kBatchMode;
  void* base;
  int64_t file_offset;
  int64_t base_offset;
  size_t nbytes;
  void* file;
  int opcode;
  void* cookie;
};

struct BatchEvent {
  void* cookie;
  int status;
  size_t result;
};

}  // namespace ferry::cufile

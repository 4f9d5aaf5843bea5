#pragma once

// The part of libascendcl that we call, so that building needs no CANN.

#include <cstddef>
#include <cstdint>

namespace ferry::ascend {

using Result = int;
using Context = void*;
using Stream = void*;
using Event = void*;

inline constexpr Result kSuccess = 0;
inline constexpr Result kInitializedTwice = 100002;
inline constexpr Result kBadDevice = 107001;
inline constexpr Result kOutOfMemory = 207001;

inline constexpr int kHostToDevice = 1;
inline constexpr int kDeviceToHost = 2;
inline constexpr int kDeviceToDevice = 3;
inline constexpr int kHugePagesFirst = 0;
inline constexpr int kOnHost = 0;
inline constexpr int kOnDevice = 1;
inline constexpr uint32_t kRegisterPinned = 0x10000000;
inline constexpr int kEventComplete = 1;
inline constexpr size_t kKeyBytes = 65;
inline constexpr uint64_t kExportToAnyProcess = 1;
inline constexpr uint64_t kImportWithPeerAccess = 1;
// The alignment that both addresses need in an asynchronous copy within a chip.
inline constexpr uint64_t kCopyAlignment = 64;
inline constexpr uint64_t kMaxMatrixWidth = 5'000'000;
inline constexpr uint64_t kMaxMatrixHeight = 5 * 1024 * 1024;

struct PointerAttributes {
  uint32_t device;
  int location;
  uint32_t page_bytes;
  uint32_t reserved[4];
};

// What `rtPointerGetAttributes` gives. It is in libruntime, on which libascendcl depends.
struct RuntimePointerAttributes {
  int memory_type;
  int location;
  uint32_t device;
  uint32_t page_bytes;
};

// Each returns a `Result`.
#define FERRY_ASCEND_CALLS(X)                                                              \
  X(aclInit, (const char*))                                                                \
  X(aclrtGetDeviceCount, (uint32_t*))                                                      \
  X(aclrtSetDevice, (int32_t))                                                             \
  X(aclrtGetDevice, (int32_t*))                                                            \
  X(aclrtGetCurrentContext, (Context*))                                                    \
  X(aclrtSetCurrentContext, (Context))                                                     \
  X(aclrtDeviceCanAccessPeer, (int32_t*, int32_t, int32_t))                                \
  X(aclrtDeviceEnablePeerAccess, (int32_t, uint32_t))                                      \
  X(aclrtPointerGetAttributes, (const void*, PointerAttributes*))                          \
  X(rtPointerGetAttributes, (RuntimePointerAttributes*, const void*))                      \
  X(aclrtMemGetAddressRange, (void*, void**, size_t*))                                     \
  X(aclrtMalloc, (void**, size_t, int))                                                    \
  X(aclrtFree, (void*))                                                                    \
  X(aclrtMallocHost, (void**, size_t))                                                     \
  X(aclrtHostRegisterV2, (void*, uint64_t, uint32_t))                                      \
  X(aclrtHostUnregister, (void*))                                                          \
  X(aclrtCreateStream, (Stream*))                                                          \
  X(aclrtSynchronizeStream, (Stream))                                                      \
  X(aclrtMemcpy, (void*, size_t, const void*, size_t, int))                                \
  X(aclrtMemcpyAsync, (void*, size_t, const void*, size_t, int, Stream))                   \
  X(aclrtMemcpy2dAsync, (void*, size_t, const void*, size_t, size_t, size_t, int, Stream)) \
  X(aclrtCreateEvent, (Event*))                                                            \
  X(aclrtRecordEvent, (Event, Stream))                                                     \
  X(aclrtQueryEventStatus, (Event, int*))                                                  \
  X(aclrtDestroyEvent, (Event))                                                            \
  X(aclrtIpcMemGetExportKey, (void*, size_t, char*, size_t, uint64_t))                     \
  X(aclrtIpcMemImportByKey, (void**, const char*, uint64_t))                               \
  X(aclrtIpcMemClose, (const char*))

}  // namespace ferry::ascend

#pragma once

// The part of CUDA's driver API that we call, so that building needs no toolkit. The test double
// checks each name, type, layout and constant here against the real cuda.h.

#include <cstddef>
#include <cstdint>

namespace ferry::cuda {

using Result = unsigned;
using Pointer = unsigned long long;
using Context = void*;
using Stream = void*;
using Event = void*;

inline constexpr Result kSuccess = 0;
inline constexpr Result kOutOfMemory = 2;
inline constexpr Result kNotInitialized = 3;
inline constexpr Result kNoDevice = 100;
inline constexpr Result kNotReady = 600;

inline constexpr unsigned kAttributeMemoryType = 2;
inline constexpr unsigned kAttributeDeviceOrdinal = 9;
inline constexpr unsigned kHostMemory = 1;
inline constexpr unsigned kDeviceMemory = 2;
inline constexpr unsigned kPinnedForAllDevices = 1;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventWithoutTiming = 2;
inline constexpr unsigned kLazyPeerAccess = 1;
inline constexpr unsigned kCaptureRelaxed = 2;

struct Uuid {
  char bytes[16];
};

struct IpcHandle {
  char bytes[64];
};

struct Copy2d {
  struct Side {
    size_t x = 0;
    size_t y = 0;
    unsigned memory_type;
    const void* host = nullptr;
    Pointer device = 0;
    void* array = nullptr;
    size_t pitch;
  };

  Side from;
  Side to;
  size_t width;
  size_t height;
};

// Each returns a `Result`.
#define FERRY_CUDA_CALLS(X)                                       \
  X(cuInit, (unsigned))                                           \
  X(cuGetErrorName, (Result, const char**))                       \
  X(cuDeviceGetCount, (int*))                                     \
  X(cuDeviceGet, (int*, int))                                     \
  X(cuDeviceGetUuid_v2, (Uuid*, int))                             \
  X(cuDevicePrimaryCtxRetain, (Context*, int))                    \
  X(cuCtxPushCurrent_v2, (Context))                               \
  X(cuCtxPopCurrent_v2, (Context*))                               \
  X(cuCtxGetDevice, (int*))                                       \
  X(cuCtxEnablePeerAccess, (Context, unsigned))                   \
  X(cuThreadExchangeStreamCaptureMode, (unsigned*))               \
  X(cuPointerGetAttribute, (void*, unsigned, Pointer))            \
  X(cuMemGetAddressRange_v2, (Pointer*, size_t*, Pointer))        \
  X(cuMemAlloc_v2, (Pointer*, size_t))                            \
  X(cuMemFree_v2, (Pointer))                                      \
  X(cuMemHostAlloc, (void**, size_t, unsigned))                   \
  X(cuStreamCreate, (Stream*, unsigned))                          \
  X(cuStreamSynchronize, (Stream))                                \
  X(cuMemcpyHtoDAsync_v2, (Pointer, const void*, size_t, Stream)) \
  X(cuMemcpyDtoHAsync_v2, (void*, Pointer, size_t, Stream))       \
  X(cuMemcpyDtoDAsync_v2, (Pointer, Pointer, size_t, Stream))     \
  X(cuMemcpy2DAsync_v2, (const Copy2d*, Stream))                  \
  X(cuEventCreate, (Event*, unsigned))                            \
  X(cuEventRecord, (Event, Stream))                               \
  X(cuEventQuery, (Event))                                        \
  X(cuEventDestroy_v2, (Event))                                   \
  X(cuIpcGetMemHandle, (IpcHandle*, Pointer))                     \
  X(cuIpcOpenMemHandle_v2, (Pointer*, IpcHandle, unsigned))       \
  X(cuIpcCloseMemHandle, (Pointer))

}  // namespace ferry::cuda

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
using Module = void*;
using Function = void*;
using Chunk = unsigned long long;

inline constexpr Result kSuccess = 0;
inline constexpr Result kOutOfMemory = 2;
inline constexpr Result kNotInitialized = 3;
inline constexpr Result kNoDevice = 100;
inline constexpr Result kNotReady = 600;
inline constexpr Result kNotSupported = 801;

inline constexpr unsigned kAttributeMemoryType = 2;
inline constexpr unsigned kAttributeBufferId = 7;
inline constexpr unsigned kAttributeDeviceOrdinal = 9;
inline constexpr unsigned kAttributeHasIpcHandle = 10;
inline constexpr unsigned kAttributeRangeStart = 11;
inline constexpr unsigned kAttributeRangeSize = 12;
inline constexpr unsigned kAttributePhysicalId = 20;
inline constexpr unsigned kHostMemory = 1;
inline constexpr unsigned kDeviceMemory = 2;
inline constexpr unsigned kPinnedForAllDevices = 1;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventWithoutTiming = 2;
inline constexpr unsigned kLazyPeerAccess = 1;
inline constexpr unsigned kCaptureRelaxed = 2;
inline constexpr unsigned kNotCapturing = 0;
inline constexpr unsigned kSourceInStreamOrder = 1;
inline constexpr unsigned kFileDescriptor = 1;
inline constexpr unsigned kOnDevice = 1;
inline constexpr unsigned kReadWrite = 3;
inline constexpr unsigned kDevicePciBus = 33;
inline constexpr unsigned kDevicePciDevice = 34;
inline constexpr unsigned kDevicePciDomain = 50;
inline constexpr unsigned kDeviceFlushOptions = 117;
inline constexpr unsigned kDeviceWriteOrdering = 118;
inline constexpr unsigned kDeviceHasDmaBuf = 124;
inline constexpr unsigned kDmaBufDescriptor = 1;
inline constexpr unsigned kFlushByHost = 1;
inline constexpr unsigned kFlushCurrentContext = 0;
inline constexpr unsigned kVisibleToOwner = 100;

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

struct Location {
  unsigned type;
  int index;
};

struct BatchAttributes {
  unsigned source_order = kSourceInStreamOrder;
  Location hints[2] = {};
  unsigned flags = 0;
};

struct ChunkProperties {
  unsigned type;
  unsigned handle_types;
  Location location;
  void* windows;
  unsigned char flags[8];
};

struct Access {
  Location location;
  unsigned flags;
};

// `cuMemcpyBatchAsync` of CUDA 12.8, and the `cuMemcpyBatchAsync_v2` that replaces it in CUDA 13.
using BatchCall12 = Result(Pointer*, Pointer*, size_t*, size_t, BatchAttributes*, size_t*, size_t,
                           size_t*, Stream);
using BatchCall13 = Result(Pointer*, Pointer*, size_t*, size_t, BatchAttributes*, size_t*, size_t,
                           Stream);

// Each returns a `Result`.
#define FERRY_CUDA_CALLS(X)                                                                \
  X(cuInit, (unsigned))                                                                    \
  X(cuGetErrorName, (Result, const char**))                                                \
  X(cuDeviceGetCount, (int*))                                                              \
  X(cuDeviceGet, (int*, int))                                                              \
  X(cuDeviceGetAttribute, (int*, unsigned, int))                                           \
  X(cuDeviceGetUuid_v2, (Uuid*, int))                                                      \
  X(cuDevicePrimaryCtxRetain, (Context*, int))                                             \
  X(cuCtxPushCurrent_v2, (Context))                                                        \
  X(cuCtxPopCurrent_v2, (Context*))                                                        \
  X(cuCtxGetDevice, (int*))                                                                \
  X(cuCtxGetStreamPriorityRange, (int*, int*))                                             \
  X(cuCtxEnablePeerAccess, (Context, unsigned))                                            \
  X(cuThreadExchangeStreamCaptureMode, (unsigned*))                                        \
  X(cuPointerGetAttribute, (void*, unsigned, Pointer))                                     \
  X(cuMemGetAddressRange_v2, (Pointer*, size_t*, Pointer))                                 \
  X(cuMemAlloc_v2, (Pointer*, size_t))                                                     \
  X(cuMemFree_v2, (Pointer))                                                               \
  X(cuMemHostAlloc, (void**, size_t, unsigned))                                            \
  X(cuMemHostRegister_v2, (void*, size_t, unsigned))                                       \
  X(cuMemHostUnregister, (void*))                                                          \
  X(cuStreamCreateWithPriority, (Stream*, unsigned, int))                                  \
  X(cuStreamSynchronize, (Stream))                                                         \
  X(cuStreamIsCapturing, (Stream, unsigned*))                                              \
  X(cuStreamGetId, (Stream, unsigned long long*))                                          \
  X(cuMemcpyHtoDAsync_v2, (Pointer, const void*, size_t, Stream))                          \
  X(cuMemcpyDtoHAsync_v2, (void*, Pointer, size_t, Stream))                                \
  X(cuMemcpyDtoDAsync_v2, (Pointer, Pointer, size_t, Stream))                              \
  X(cuMemcpyPeerAsync, (Pointer, Context, Pointer, Context, size_t, Stream))               \
  X(cuMemcpy2DAsync_v2, (const Copy2d*, Stream))                                           \
  X(cuModuleLoadData, (Module*, const void*))                                              \
  X(cuModuleGetFunction, (Function*, Module, const char*))                                 \
  X(cuLaunchKernel, (Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
                     unsigned, Stream, void**, void**))                                    \
  X(cuLaunchHostFunc, (Stream, void (*)(void*), void*))                                    \
  X(cuEventCreate, (Event*, unsigned))                                                     \
  X(cuEventRecord, (Event, Stream))                                                        \
  X(cuEventQuery, (Event))                                                                 \
  X(cuEventDestroy_v2, (Event))                                                            \
  X(cuIpcGetMemHandle, (IpcHandle*, Pointer))                                              \
  X(cuIpcOpenMemHandle_v2, (Pointer*, IpcHandle, unsigned))                                \
  X(cuIpcCloseMemHandle, (Pointer))                                                        \
  X(cuMemGetHandleForAddressRange, (void*, Pointer, size_t, unsigned, unsigned long long)) \
  X(cuFlushGPUDirectRDMAWrites, (unsigned, unsigned))                                      \
  X(cuMemRetainAllocationHandle, (Chunk*, void*))                                          \
  X(cuMemGetAllocationPropertiesFromHandle, (ChunkProperties*, Chunk))                     \
  X(cuMemExportToShareableHandle, (void*, Chunk, unsigned, unsigned long long))            \
  X(cuMemImportFromShareableHandle, (Chunk*, void*, unsigned))                             \
  X(cuMemRelease, (Chunk))                                                                 \
  X(cuMemAddressReserve, (Pointer*, size_t, size_t, Pointer, unsigned long long))          \
  X(cuMemAddressFree, (Pointer, size_t))                                                   \
  X(cuMemMap, (Pointer, size_t, size_t, Chunk, unsigned long long))                        \
  X(cuMemUnmap, (Pointer, size_t))                                                         \
  X(cuMemSetAccess, (Pointer, size_t, const Access*, size_t))

}  // namespace ferry::cuda

#pragma once

// Checks our declarations of the driver API against the real header.

#include <cuda.h>

#include <string_view>
#include <type_traits>

#include "device/cuda_abi.hpp"

// Headers before CUDA 13 declare it under this name too, beside an older one.
#undef cuDeviceGetUuid

namespace {

// Whether a value of one type can be passed as the other. The vendor's handles are our `void*`.
template <class Ours, class Real>
constexpr bool same_abi() {
  if constexpr (std::is_void_v<Ours> || std::is_void_v<Real>) {
    return std::is_void_v<Ours>;
  } else if constexpr (std::is_function_v<Ours>) {
    return std::is_same_v<Ours, Real>;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Real>) {
    return same_abi<std::remove_pointer_t<Ours>, std::remove_pointer_t<Real>>();
  } else {
    return sizeof(Ours) == sizeof(Real) && std::is_class_v<Ours> == std::is_class_v<Real> &&
           std::is_pointer_v<Ours> == std::is_pointer_v<Real>;
  }
}

template <class Result, class... Ours, class... Real>
constexpr bool same_abi(Result (*)(Ours...), CUresult (*)(Real...)) {
  return (same_abi<Result, CUresult>() && ... && same_abi<Ours, Real>());
}

}  // namespace

namespace ferry::cuda {

// A name that the header maps to a newer one is not the symbol that a compiled call would use.
#define EXPANDED(name) #name
#define X(name, arguments)                                                                        \
  static_assert(same_abi(static_cast<Result(*) arguments>(nullptr), decltype(&::name){}), #name); \
  static_assert(std::string_view(#name) == EXPANDED(name));
FERRY_CUDA_CALLS(X)

static_assert(kSuccess == CUDA_SUCCESS && kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kNotInitialized == CUDA_ERROR_NOT_INITIALIZED && kNoDevice == CUDA_ERROR_NO_DEVICE);
static_assert(kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kAttributeMemoryType == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(kAttributeDeviceOrdinal == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
static_assert(kHostMemory == CU_MEMORYTYPE_HOST && kDeviceMemory == CU_MEMORYTYPE_DEVICE);
static_assert(kPinnedForAllDevices == CU_MEMHOSTALLOC_PORTABLE);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(kEventWithoutTiming == CU_EVENT_DISABLE_TIMING);
static_assert(kLazyPeerAccess == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
static_assert(kCaptureRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kNotSupported == CUDA_ERROR_NOT_SUPPORTED);
static_assert(kAttributeBufferId == CU_POINTER_ATTRIBUTE_BUFFER_ID);
static_assert(kAttributeHasIpcHandle == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE);
static_assert(kAttributeRangeStart == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
static_assert(kAttributeRangeSize == CU_POINTER_ATTRIBUTE_RANGE_SIZE);
static_assert(kAttributePhysicalId == CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID);
static_assert(kNotCapturing == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(kFileDescriptor == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
static_assert(kOnDevice == CU_MEM_LOCATION_TYPE_DEVICE);
static_assert(kReadWrite == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
static_assert(kDeviceFlushOptions == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
static_assert(kDeviceWriteOrdering == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
static_assert(kDeviceHasDmaBuf == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
static_assert(kDmaBufDescriptor == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
static_assert(kFlushByHost == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST);
static_assert(kFlushCurrentContext == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX);
static_assert(kVisibleToOwner == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
static_assert(kVisibleToOwner == CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER);
static_assert(offsetof(ChunkProperties, handle_types) ==
              offsetof(CUmemAllocationProp, requestedHandleTypes));
static_assert(offsetof(Access, flags) == offsetof(CUmemAccessDesc, flags));
#if CUDA_VERSION >= 12080
static_assert(kSourceInStreamOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
static_assert(offsetof(BatchAttributes, flags) == offsetof(CUmemcpyAttributes, flags));
using BatchCall = std::conditional_t<(CUDA_VERSION >= 13000), BatchCall13, BatchCall12>;
static_assert(same_abi(static_cast<BatchCall*>(nullptr), decltype(&::cuMemcpyBatchAsync){}));
#endif
#define SAME_PLACE(mine, real) \
  static_assert(offsetof(Copy2d, mine) == offsetof(CUDA_MEMCPY2D, real))
SAME_PLACE(from.memory_type, srcMemoryType);
SAME_PLACE(from.host, srcHost);
SAME_PLACE(from.device, srcDevice);
SAME_PLACE(from.pitch, srcPitch);
SAME_PLACE(to.memory_type, dstMemoryType);
SAME_PLACE(to.host, dstHost);
SAME_PLACE(to.device, dstDevice);
SAME_PLACE(to.pitch, dstPitch);
SAME_PLACE(width, WidthInBytes);
SAME_PLACE(height, Height);

}  // namespace ferry::cuda

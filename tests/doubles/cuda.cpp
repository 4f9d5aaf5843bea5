// A double of libcuda, with the prototypes of the real header.

#include <cuda.h>

#include <string_view>
#include <type_traits>
#include <vector>

#include "accelerator.hpp"
#include "device/cuda_abi.hpp"

// Headers before CUDA 13 declare it under this name too, beside an older one.
#undef cuDeviceGetUuid

namespace {

namespace ours = ferry::cuda;

// Whether a value of one type can be passed as the other. The vendor's handles are our `void*`.
template <class Ours, class Real>
constexpr bool same_abi() {
  if constexpr (std::is_void_v<Ours> || std::is_void_v<Real>) {
    return std::is_void_v<Ours>;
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

struct CUctx_st {
  int device;
};

namespace {

CUctx_st contexts[kDevices] = {{0}, {1}};
// An array, since a thread may call in while its destructors run.
thread_local CUcontext context_stack[64];
thread_local int context_depth = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void note_unsafe_call() {
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
    ++machine.counts["calls that spoil a capture"];
}

int device_now() { return context_stack[context_depth - 1]->device; }

CUresult invalid_unless(bool valid) { return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

// A copy with pageable memory is over when its call returns.
CUresult copy_on(Lock& lock, CUstream handle, End to, End from, size_t width, size_t rows = 1) {
  Stream* stream = stream_of(handle, device_now());
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (to.bytes == nullptr || from.bytes == nullptr) return CUDA_ERROR_INVALID_VALUE;
  enqueue(*stream, [=] { copy_now(to, from, width, rows); });
  for (const End& end : {to, from}) {
    if (end.allocation || is_pinned(end.bytes, end.pitch * (rows - 1) + width)) continue;
    ++machine.counts["pageable copies"];
    drain(lock, *stream);
  }
  return CUDA_SUCCESS;
}

}  // namespace

// Checked before the lock, which a forked child may have inherited in its held state.
#define STARTED                                                          \
  if (machine.started_by != getpid()) return CUDA_ERROR_NOT_INITIALIZED; \
  Lock lock(machine.mutex);                                              \
  if (int fault = enter(__func__)) return static_cast<CUresult>(fault)
#define IN_CONTEXT \
  STARTED;         \
  if (context_depth == 0) return CUDA_ERROR_INVALID_CONTEXT

EXPORT CUresult cuInit(unsigned flags) {
  if (machine.started_by != 0 && machine.started_by != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  Lock lock(machine.mutex);
  if (int fault = enter(__func__)) return static_cast<CUresult>(fault);
  machine.started_by = getpid();
  return invalid_unless(flags == 0);
}

EXPORT CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAMED(code) \
  if (error == code) return *name = #code, CUDA_SUCCESS
  NAMED(CUDA_ERROR_INVALID_VALUE);
  NAMED(CUDA_ERROR_OUT_OF_MEMORY);
  NAMED(CUDA_ERROR_NOT_INITIALIZED);
  NAMED(CUDA_ERROR_NO_DEVICE);
  NAMED(CUDA_ERROR_INVALID_CONTEXT);
  NAMED(CUDA_ERROR_INVALID_HANDLE);
  NAMED(CUDA_ERROR_ILLEGAL_ADDRESS);
  return *name = nullptr, CUDA_ERROR_INVALID_VALUE;
}

EXPORT CUresult cuDeviceGetCount(int* count) {
  STARTED;
  return *count = kDevices, CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  STARTED;
  if (ordinal < 0 || ordinal >= kDevices) return CUDA_ERROR_INVALID_DEVICE;
  return *device = ordinal, CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  STARTED;
  std::memset(uuid, 'a' + device, sizeof *uuid);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  STARTED;
  if (device < 0 || device >= kDevices) return CUDA_ERROR_INVALID_DEVICE;
  ++machine.counts["contexts on " + std::to_string(device)];
  return *context = &contexts[device], CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPushCurrent(CUcontext context) {
  STARTED;
  if (context == nullptr || context_depth == std::ssize(context_stack))
    return CUDA_ERROR_INVALID_CONTEXT;
  return context_stack[context_depth++] = context, CUDA_SUCCESS;
}

EXPORT CUresult cuCtxSetCurrent(CUcontext context) {
  STARTED;
  if (context_depth > 0) --context_depth;
  if (context != nullptr) context_stack[context_depth++] = context;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPopCurrent(CUcontext* context) {
  IN_CONTEXT;
  return *context = context_stack[--context_depth], CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetDevice(CUdevice* device) {
  IN_CONTEXT;
  return *device = device_now(), CUDA_SUCCESS;
}

EXPORT CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  IN_CONTEXT;
  return invalid_unless(flags == 0 && peer->device != device_now());
}

EXPORT CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

EXPORT CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute,
                                      CUdeviceptr address) {
  STARTED;
  auto found = allocation_at(address);
  if (!found && !is_pinned(reinterpret_cast<void*>(address), 1)) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
    *static_cast<CUmemorytype*>(out) = found ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    return CUDA_SUCCESS;
  }
  *static_cast<int*>(out) = found ? found->device : 0;
  return invalid_unless(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
}

EXPORT CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* nbytes, CUdeviceptr address) {
  IN_CONTEXT;
  auto found = allocation_at(address);
  if (!found) return CUDA_ERROR_NOT_FOUND;
  return *base = found->address, *nbytes = found->nbytes, CUDA_SUCCESS;
}

EXPORT CUresult cuMemAlloc(CUdeviceptr* address, size_t nbytes) {
  IN_CONTEXT;
  note_unsafe_call();
  if (nbytes == 0) return CUDA_ERROR_INVALID_VALUE;
  return (*address = allocate(nbytes, device_now())) != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

EXPORT CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  return invalid_unless(release(address, false));
}

EXPORT CUresult cuMemHostAlloc(void** memory, size_t nbytes, unsigned) {
  IN_CONTEXT;
  note_unsafe_call();
  return *memory = allocate_pinned(nbytes), CUDA_SUCCESS;
}

EXPORT CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  IN_CONTEXT;
  *stream = reinterpret_cast<CUstream>(make_stream(device_now()));
  // Blocking streams, which wait for the default one, are not modelled.
  return invalid_unless(flags == CU_STREAM_NON_BLOCKING);
}

EXPORT CUresult cuStreamSynchronize(CUstream handle) {
  if (machine.started_by != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  Lock lock(machine.mutex);
  if (context_depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  Stream* stream = stream_of(handle, device_now());
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  note_unsafe_call();
  // A stream that reports a failure has no work left.
  int fault = enter(__func__);
  fault != 0 ? stream->queue.clear() : drain(lock, *stream);
  return static_cast<CUresult>(fault);
}

EXPORT CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t nbytes,
                                  CUstream stream) {
  IN_CONTEXT;
  return copy_on(lock, stream, End::device(to, nbytes), End::host(from), nbytes);
}

EXPORT CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t nbytes, CUstream stream) {
  IN_CONTEXT;
  return copy_on(lock, stream, End::host(to), End::device(from, nbytes), nbytes);
}

EXPORT CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t nbytes,
                                  CUstream stream) {
  IN_CONTEXT;
  return copy_on(lock, stream, End::device(to, nbytes), End::device(from, nbytes), nbytes);
}

EXPORT CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  IN_CONTEXT;
  size_t width = copy->WidthInBytes, rows = copy->Height;
  if (copy->srcXInBytes || copy->srcY || copy->dstXInBytes || copy->dstY || rows == 0 ||
      std::min(copy->srcPitch, copy->dstPitch) < width ||
      std::max(copy->srcPitch, copy->dstPitch) > INT32_MAX) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  auto end = [&](CUmemorytype type, const void* host, CUdeviceptr device, size_t pitch) {
    if (type == CU_MEMORYTYPE_HOST) return End::host(host, pitch);
    return End::device(type == CU_MEMORYTYPE_DEVICE ? device : 0, pitch * (rows - 1) + width,
                       pitch);
  };
  return copy_on(
      lock, stream, end(copy->dstMemoryType, copy->dstHost, copy->dstDevice, copy->dstPitch),
      end(copy->srcMemoryType, copy->srcHost, copy->srcDevice, copy->srcPitch), width, rows);
}

EXPORT CUresult cuEventCreate(CUevent* event, unsigned) {
  IN_CONTEXT;
  return *event = reinterpret_cast<CUevent>(make_event(device_now())), CUDA_SUCCESS;
}

EXPORT CUresult cuEventRecord(CUevent handle, CUstream on) {
  IN_CONTEXT;
  auto* event = reinterpret_cast<Event*>(handle);
  Stream* stream = machine.events.contains(event) ? stream_of(on, event->device) : nullptr;
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  return record(*event, *stream), CUDA_SUCCESS;
}

EXPORT CUresult cuEventQuery(CUevent handle) {
  STARTED;
  auto* event = reinterpret_cast<Event*>(handle);
  if (!machine.events.contains(event)) return CUDA_ERROR_INVALID_HANDLE;
  note_unsafe_call();
  return has_happened(*event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

EXPORT CUresult cuEventDestroy(CUevent event) {
  STARTED;
  return destroy_event(reinterpret_cast<Event*>(event)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

EXPORT CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  IN_CONTEXT;
  auto found = allocation_at(address);
  if (!found || !found->exportable || found->imported_from >= 0) return CUDA_ERROR_INVALID_VALUE;
  Name name = name_of(*found, found->fd);
  *handle = {};
  std::memcpy(handle, &name, sizeof name);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  IN_CONTEXT;
  Name name;
  std::memcpy(&name, &handle, sizeof name);
  if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
  auto opened = import(name, device_now());
  if (!opened) return CUDA_ERROR_INVALID_CONTEXT;
  return *address = opened->address, CUDA_SUCCESS;
}

EXPORT CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  IN_CONTEXT;
  auto found = allocation_at(address);
  bool opened_here = found && std::exchange(found, nullptr)->device == device_now();
  return invalid_unless(opened_here && release(address, true));
}

// A double of libcuda, with the prototypes of the real header.

#include <cuda.h>

#include <string_view>
#include <type_traits>
#include <vector>

#include "accelerator.hpp"
#include "cuda_kernels.hpp"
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

constexpr size_t kGranule = size_t{2} << 20;

// Each reference to physical memory has a handle of its own here.
auto& physicals = *new std::map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>>;
uint64_t last_id = 0;

CUmemGenericAllocationHandle handle_for(std::shared_ptr<Physical> physical) {
  ++machine.counts["chunk handles"];
  physicals[++last_id] = std::move(physical);
  return last_id;
}

std::shared_ptr<Allocation> reservation_at(CUdeviceptr address, size_t nbytes) {
  auto after = machine.allocations.upper_bound(address);
  if (after == machine.allocations.begin()) return nullptr;
  auto found = std::prev(after)->second;
  return found->is_reserved() && address + nbytes <= found->address + found->nbytes ? found
                                                                                    : nullptr;
}

// Only memory from cuMemAlloc is mapped on a device's peers without being asked for.
bool needs_peer_call(const End& to, const End& from) {
  return to.allocation && from.allocation && to.allocation->device != from.allocation->device &&
         (to.allocation->is_reserved() || from.allocation->is_reserved());
}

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
  if (device_count() == 0) return CUDA_ERROR_NO_DEVICE;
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
  return *count = device_count(), CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  STARTED;
  if (ordinal < 0 || ordinal >= device_count()) return CUDA_ERROR_INVALID_DEVICE;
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
  wait_for_kernels(lock, device_now());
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
  auto give = [out]<class T>(T value) { return *static_cast<T*>(out) = value, CUDA_SUCCESS; };
  std::pair<uintptr_t, size_t> range =
      found ? std::pair(found->address, found->nbytes)
            : std::pair<uintptr_t, size_t>(*std::prev(machine.pinned.upper_bound(address)));
  auto* chunk = found ? found->chunk_at(address) : nullptr;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give(found ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return give(found ? found->device : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return give(range.first);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return give(range.second);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return give(found && found->exportable && !found->is_reserved());
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
      return chunk ? give(chunk->second.id) : CUDA_ERROR_NOT_SUPPORTED;
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

EXPORT CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* nbytes, CUdeviceptr address) {
  IN_CONTEXT;
  auto found = allocation_at(address);
  if (!found) return CUDA_ERROR_NOT_FOUND;
  return std::tie(*base, *nbytes) = found->block_at(address), CUDA_SUCCESS;
}

EXPORT CUresult cuMemAlloc(CUdeviceptr* address, size_t nbytes) {
  IN_CONTEXT;
  note_unsafe_call();
  if (nbytes == 0) return CUDA_ERROR_INVALID_VALUE;
  return (*address = allocate(nbytes, device_now())) != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

EXPORT CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  wait_for_kernels(lock, device_now());
  return invalid_unless(release(address, false));
}

EXPORT CUresult cuMemHostAlloc(void** memory, size_t nbytes, unsigned) {
  IN_CONTEXT;
  note_unsafe_call();
  return *memory = allocate_pinned(nbytes), CUDA_SUCCESS;
}

EXPORT CUresult cuMemHostRegister(void* memory, size_t nbytes, unsigned) {
  IN_CONTEXT;
  if (is_pinned(memory, 1)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  return pin(memory, nbytes), CUDA_SUCCESS;
}

EXPORT CUresult cuMemHostUnregister(void* memory) {
  IN_CONTEXT;
  wait_for_kernels(lock, device_now());
  return unpin(memory) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

EXPORT CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  IN_CONTEXT;
  *stream = reinterpret_cast<CUstream>(make_stream(device_now()));
  // Blocking streams, which wait for the default one, are not modelled.
  return invalid_unless(flags == CU_STREAM_NON_BLOCKING);
}

EXPORT CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  IN_CONTEXT;
  return *lowest = 0, *highest = -5, CUDA_SUCCESS;
}

EXPORT CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  IN_CONTEXT;
  *stream = reinterpret_cast<CUstream>(make_stream(device_now()));
  return invalid_unless(flags == CU_STREAM_NON_BLOCKING);
}

EXPORT CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  IN_CONTEXT;
  *id = reinterpret_cast<uintptr_t>(stream_of(handle, device_now()));
  return *id != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

// Capturing is not modelled.
EXPORT CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  IN_CONTEXT;
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return stream_of(handle, device_now()) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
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
  End target = End::device(to, nbytes), source = End::device(from, nbytes);
  if (needs_peer_call(target, source)) return CUDA_ERROR_INVALID_VALUE;
  return copy_on(lock, stream, target, source, nbytes);
}

EXPORT CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                                  CUcontext from_context, size_t nbytes, CUstream stream) {
  IN_CONTEXT;
  End target = End::device(to, nbytes), source = End::device(from, nbytes);
  if (!target.allocation || target.allocation->device != to_context->device || !source.allocation ||
      source.allocation->device != from_context->device)
    return CUDA_ERROR_INVALID_VALUE;
  return copy_on(lock, stream, target, source, nbytes);
}

#if CUDA_VERSION >= 12080
// The copies of a batch have no order, so these run backwards.
EXPORT CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                                   CUmemcpyAttributes* attributes, size_t* firsts,
                                   size_t attribute_count,
#if CUDA_VERSION < 13000
                                   size_t*,
#endif
                                   CUstream stream) {
  IN_CONTEXT;
  if (count == 0 || attribute_count != 1 || firsts[0] != 0 ||
      attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM || stream == nullptr ||
      stream == CU_STREAM_LEGACY)
    return CUDA_ERROR_INVALID_VALUE;
  auto end = [](CUdeviceptr address, size_t nbytes) {
    void* memory = reinterpret_cast<void*>(address);
    return is_pinned(memory, nbytes) ? End::host(memory) : End::device(address, nbytes);
  };
  for (size_t i = count; i-- > 0;) {
    End target = end(to[i], sizes[i]), source = end(from[i], sizes[i]);
    if (needs_peer_call(target, source)) return CUDA_ERROR_INVALID_VALUE;
    if (CUresult result = copy_on(lock, stream, target, source, sizes[i])) return result;
  }
  return CUDA_SUCCESS;
}
#endif

// A module is its text.
EXPORT CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  wait_for_kernels(lock, device_now());
  return *module = static_cast<CUmodule>(const_cast<void*>(image)), CUDA_SUCCESS;
}

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT;
  std::string_view text(reinterpret_cast<const char*>(module));
  *function = reinterpret_cast<CUfunction>(kernel_named(name));
  bool found = *function && text.find(std::string(".entry ") + name + "(") != text.npos;
  return found ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y,
                               unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                               unsigned threads_z, unsigned, CUstream handle, void** arguments,
                               void**) {
  IN_CONTEXT;
  Stream* stream = stream_of(handle, device_now());
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (blocks_x == 0 || blocks_y == 0 || blocks_y > 65535 || threads_x > 1024 ||
      blocks_z * threads_y * threads_z != 1)
    return CUDA_ERROR_INVALID_VALUE;
  enqueue(*stream,
          [kernel = reinterpret_cast<Kernel*>(function),
           table = arguments ? *static_cast<const void**>(arguments[0]) : nullptr,
           grid = Grid{device_now(), blocks_y, blocks_x * threads_x}] { kernel(table, grid); });
  return CUDA_SUCCESS;
}

// The function runs under the machine's lock, so one that calls the driver hangs.
EXPORT CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* argument) {
  IN_CONTEXT;
  Stream* stream = stream_of(handle, device_now());
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  return enqueue(*stream, [=] { function(argument); }), CUDA_SUCCESS;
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
  if (!found || !found->exportable || found->is_reserved() || found->imported_from >= 0)
    return CUDA_ERROR_INVALID_VALUE;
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
  for (const auto& [_, each] : machine.allocations) {
    if (each->imported_from >= 0 && each->inode() == name.inode) return CUDA_ERROR_ALREADY_MAPPED;
  }
  auto opened = import(name, device_now());
  if (!opened) return CUDA_ERROR_INVALID_CONTEXT;
  return *address = opened->address, CUDA_SUCCESS;
}

EXPORT CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  IN_CONTEXT;
  wait_for_kernels(lock, device_now());
  auto found = allocation_at(address);
  bool opened_here = found && std::exchange(found, nullptr)->device == device_now();
  return invalid_unless(opened_here && release(address, true));
}

// Virtual memory management, on which torch's expandable segments are built.

EXPORT CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t nbytes,
                            const CUmemAllocationProp* properties, unsigned long long) {
  STARTED;
  if (nbytes == 0 || nbytes % kGranule != 0) return CUDA_ERROR_INVALID_VALUE;
  int fd = memfd_create("double", MFD_CLOEXEC);
  if (fd < 0 || ftruncate(fd, nbytes) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = handle_for(std::make_shared<Physical>(fd, nbytes, properties->location.id,
                                                  properties->requestedHandleTypes));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  STARTED;
  if (physicals.erase(handle) == 0) return CUDA_ERROR_INVALID_VALUE;
  return --machine.counts["chunk handles"], CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressReserve(CUdeviceptr* address, size_t nbytes, size_t, CUdeviceptr,
                                    unsigned long long) {
  STARTED;
  if (nbytes == 0 || nbytes % kGranule != 0) return CUDA_ERROR_INVALID_VALUE;
  ++machine.counts["reserved ranges"];
  return *address = adopt(-1, nbytes, 0)->address, CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressFree(CUdeviceptr address, size_t nbytes) {
  STARTED;
  auto found = reservation_at(address, nbytes);
  if (!found || found->nbytes != nbytes || !found->chunks.empty()) return CUDA_ERROR_INVALID_VALUE;
  --machine.counts["reserved ranges"];
  return machine.allocations.erase(address), CUDA_SUCCESS;
}

EXPORT CUresult cuMemMap(CUdeviceptr address, size_t nbytes, size_t offset,
                         CUmemGenericAllocationHandle handle, unsigned long long) {
  STARTED;
  auto range = reservation_at(address, nbytes);
  auto physical = physicals.find(handle);
  if (!range || range->chunk_at(address) || physical == physicals.end() || offset != 0 ||
      physical->second->nbytes != nbytes)
    return CUDA_ERROR_INVALID_VALUE;
  char* place = range->bytes + (address - range->address);
  mmap(place, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, physical->second->fd, 0);
  madvise(place, nbytes, MADV_DONTFORK);
  range->chunks[address] = {physical->second, ++last_id};
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemSetAccess(CUdeviceptr address, size_t nbytes, const CUmemAccessDesc* access,
                               size_t count) {
  STARTED;
  auto range = reservation_at(address, nbytes);
  if (!range || count != 1 || access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
    return CUDA_ERROR_INVALID_VALUE;
  for (CUdeviceptr at = address; at < address + nbytes; at += range->block_at(at).second) {
    if (!range->chunks.contains(at)) return CUDA_ERROR_INVALID_VALUE;
    range->chunks[at].accessible = true;
  }
  return range->device = access->location.id, CUDA_SUCCESS;
}

// Unlike freeing, it lets no queued copy run first.
EXPORT CUresult cuMemUnmap(CUdeviceptr address, size_t nbytes) {
  STARTED;
  auto range = reservation_at(address, nbytes);
  if (range) wait_for_kernels(lock, range->device);
  if (!range || !range->chunks.contains(address) || range->block_at(address).second != nbytes)
    return CUDA_ERROR_INVALID_VALUE;
  mmap(range->bytes + (address - range->address), nbytes, PROT_NONE,
       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  return range->chunks.erase(address), CUDA_SUCCESS;
}

EXPORT CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* memory) {
  STARTED;
  auto address = reinterpret_cast<uintptr_t>(memory);
  auto range = reservation_at(address, 1);
  auto* chunk = range ? range->chunk_at(address) : nullptr;
  if (chunk == nullptr) return CUDA_ERROR_INVALID_VALUE;
  return *handle = handle_for(chunk->second.physical), CUDA_SUCCESS;
}

EXPORT CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                       CUmemGenericAllocationHandle handle) {
  STARTED;
  if (!physicals.contains(handle)) return CUDA_ERROR_INVALID_VALUE;
  *properties = {CU_MEM_ALLOCATION_TYPE_PINNED,
                 static_cast<CUmemAllocationHandleType>(physicals[handle]->handle_types),
                 {CU_MEM_LOCATION_TYPE_DEVICE, physicals[handle]->device}};
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                             CUmemAllocationHandleType type, unsigned long long) {
  STARTED;
  if (!physicals.contains(handle) || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
      !(physicals[handle]->handle_types & type))
    return CUDA_ERROR_INVALID_VALUE;
  return invalid_unless((*static_cast<int*>(out) = dup(physicals[handle]->fd)) >= 0);
}

EXPORT CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                               CUmemAllocationHandleType type) {
  STARTED;
  struct stat status;
  int fd = reinterpret_cast<intptr_t>(shared);
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || fstat(fd, &status) != 0)
    return CUDA_ERROR_INVALID_VALUE;
  *handle = handle_for(std::make_shared<Physical>(fcntl(fd, F_DUPFD_CLOEXEC, 0), status.st_size, 0,
                                                  CU_MEM_HANDLE_TYPE_NONE));
  return CUDA_SUCCESS;
}

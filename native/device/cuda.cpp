#include <bit>
#include <cstring>
#include <mutex>
#include <set>

#include "device/cuda_abi.hpp"
#include "device/vendors.hpp"

namespace ferry {
namespace cuda {
namespace {

struct Calls {
  const VendorLibrary& library;
#define X(name, arguments) VendorCall<Result arguments> name{library, #name};
  FERRY_CUDA_CALLS(X)
#undef X
};

Pointer pointer_to(const std::byte* memory) { return reinterpret_cast<Pointer>(memory); }

const char* remedy_for(Result result) {
  switch (result) {
    case kOutOfMemory:
      return "free some device memory, or ask for less";
    case kNotInitialized:
      return "CUDA does not survive fork, so start child processes with spawn";
    case kNoDevice:
      return "check nvidia-smi and CUDA_VISIBLE_DEVICES";
    default:
      return "check that the memory and the stream are still valid, and see nvidia-smi";
  }
}

Copy2d::Side side_of(const std::byte* memory, bool on_host, int64_t stride) {
  Copy2d::Side side{.memory_type = on_host ? kHostMemory : kDeviceMemory,
                    .pitch = static_cast<size_t>(stride)};
  if (on_host) {
    side.host = memory;
  } else {
    side.device = pointer_to(memory);
  }
  return side;
}

// It works in each device's primary context, as the runtime, torch and CuPy do.
class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(const VendorLibrary& library) : cu_{library} {}

  std::optional<int> device_holding(uint64_t address) override {
    unsigned type = 0;
    int index = 0;
    bool found = cu_.cuPointerGetAttribute(&type, kAttributeMemoryType, address) == kSuccess &&
                 type == kDeviceMemory &&
                 cu_.cuPointerGetAttribute(&index, kAttributeDeviceOrdinal, address) == kSuccess;
    return found ? std::optional(index) : std::nullopt;
  }

  std::optional<int> current_device() override {
    int index = 0;
    return cu_.cuCtxGetDevice(&index) == kSuccess ? std::optional(index) : std::nullopt;
  }

  int device_count() override {
    std::lock_guard lock(mutex_);
    if (contexts_.empty()) {
      int count = 0;
      call(cu_.cuInit, 0);
      call(cu_.cuDeviceGetCount, &count);
      contexts_.resize(count);
    }
    return contexts_.size();
  }

  Driver::Uuid uuid(int index) override {
    cuda::Uuid id{};
    if (cu_.cuDeviceGetUuid_v2) call(cu_.cuDeviceGetUuid_v2, &id, device(index));
    return std::bit_cast<Driver::Uuid>(id);
  }

  bool imports_may_linger() const override { return true; }

  std::optional<Block> block_holding(uint64_t address) override {
    Pointer base = 0;
    size_t nbytes = 0;
    if (cu_.cuMemGetAddressRange_v2(&base, &nbytes, address) != kSuccess) return std::nullopt;
    return Block{base, nbytes};
  }

  std::byte* allocate(uint64_t nbytes) override {
    Pointer memory = 0;
    call(cu_.cuMemAlloc_v2, &memory, nbytes);
    return reinterpret_cast<std::byte*>(memory);
  }

  void free(std::byte* memory) override { call(cu_.cuMemFree_v2, pointer_to(memory)); }

  std::byte* allocate_pinned(uint64_t nbytes) override {
    void* memory = nullptr;
    call(cu_.cuMemHostAlloc, &memory, nbytes, kPinnedForAllDevices);
    return static_cast<std::byte*>(memory);
  }

  bool connect_to(int index) override {
    Context peer = context(index);
    std::lock_guard lock(mutex_);
    // Where this fails, the driver itself copies through the host.
    if (connected_.emplace(current_device(), index).second) cu_.cuCtxEnablePeerAccess(peer, 0);
    return true;
  }

  Stream make_stream() override {
    Stream stream = nullptr;
    call(cu_.cuStreamCreate, &stream, kStreamNonBlocking);
    return stream;
  }

  void start(const Copy& copy, Stream stream) override {
    if (copy.is_matrix()) {
      Copy2d rows{side_of(copy.from, copy.way == Way::kToDevice, copy.from_stride),
                  side_of(copy.to, copy.way == Way::kToHost, copy.to_stride), copy.length,
                  copy.count};
      return call(cu_.cuMemcpy2DAsync_v2, &rows, stream);
    }
    // These calls name the direction, so that a stale device pointer cannot pass for host memory.
    for_each_run(copy, [&](std::byte* to, const std::byte* from) {
      switch (copy.way) {
        case Way::kToDevice:
          return call(cu_.cuMemcpyHtoDAsync_v2, pointer_to(to), from, copy.length, stream);
        case Way::kToHost:
          return call(cu_.cuMemcpyDtoHAsync_v2, to, pointer_to(from), copy.length, stream);
        case Way::kAcross:
          return call(cu_.cuMemcpyDtoDAsync_v2, pointer_to(to), pointer_to(from), copy.length,
                      stream);
      }
    });
  }

  void wait_for(Stream stream) override { call(cu_.cuStreamSynchronize, stream); }

  Event record(uint64_t stream) override {
    Event event = nullptr;
    call(cu_.cuEventCreate, &event, kEventWithoutTiming);
    Result result = cu_.cuEventRecord(event, reinterpret_cast<Stream>(stream));
    if (result != kSuccess) forget(event);
    check(cu_.cuEventRecord.name(), result);
    return event;
  }

  bool has_happened(Event event) override {
    Result result = cu_.cuEventQuery(event);
    if (result != kNotReady) check(cu_.cuEventQuery.name(), result);
    return result == kSuccess;
  }

  void forget(Event event) override { cu_.cuEventDestroy_v2(event); }

  Handle export_block(const Block& block) override {
    IpcHandle exported;
    check(cu_.cuIpcGetMemHandle.name(), cu_.cuIpcGetMemHandle(&exported, block.address),
          "only cudaMalloc's memory can be exported, so turn off expandable_segments and "
          "cudaMallocAsync");
    Handle handle{};
    std::memcpy(handle.data(), &exported, sizeof exported);
    return handle;
  }

  void end_export(const Block&) override {}

  uint64_t import_block(const Handle& handle, uint64_t) override {
    IpcHandle exported;
    std::memcpy(&exported, handle.data(), sizeof exported);
    Pointer address = 0;
    check(cu_.cuIpcOpenMemHandle_v2.name(),
          cu_.cuIpcOpenMemHandle_v2(&address, exported, kLazyPeerAccess),
          "the two devices need peer access, and containers a common IPC namespace");
    return address;
  }

  void end_import(const Handle&, uint64_t address) override {
    call(cu_.cuIpcCloseMemHandle, address);
  }

 private:
  void* select(int index) override {
    call(cu_.cuCtxPushCurrent_v2, context(index));
    // Without relaxed mode, our waits and allocations would spoil any thread's graph capture.
    unsigned mode = kCaptureRelaxed;
    cu_.cuThreadExchangeStreamCaptureMode(&mode);
    return reinterpret_cast<void*>(uintptr_t{mode});
  }

  void deselect(void* before) override {
    unsigned mode = reinterpret_cast<uintptr_t>(before);
    cu_.cuThreadExchangeStreamCaptureMode(&mode);
    Context popped;
    cu_.cuCtxPopCurrent_v2(&popped);
  }

  int device(int index) {
    int handle = 0;
    call(cu_.cuDeviceGet, &handle, index);
    return handle;
  }

  Context context(int index) {
    std::lock_guard lock(mutex_);
    Context& context = contexts_.at(index);
    if (context == nullptr) call(cu_.cuDevicePrimaryCtxRetain, &context, device(index));
    return context;
  }

  void check(const char* name, Result result, const char* remedy = nullptr) const {
    if (result == kSuccess) return;
    const char* text = nullptr;
    if (cu_.cuGetErrorName(result, &text) != kSuccess) text = "an unknown error";
    cu_.library.fail(name, text + (" (" + std::to_string(result) + ")"),
                     remedy != nullptr ? remedy : remedy_for(result),
                     result == kOutOfMemory ? Code::kNoMemory : Code::kUnavailable);
  }

  template <class Call, class... Arguments>
  void call(const Call& function, Arguments... arguments) const {
    check(function.name(), function(arguments...));
  }

  const Calls cu_;
  std::mutex mutex_;
  std::vector<Context> contexts_;
  std::set<std::pair<std::optional<int>, int>> connected_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Driver> make_cuda_driver(const VendorLibrary& library) {
  return std::make_unique<cuda::CudaDriver>(library);
}

}  // namespace ferry

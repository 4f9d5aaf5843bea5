#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "device/blocking_calls.hpp"
#include "device/cuda_abi.hpp"
#include "device/vendors.hpp"
#include "memory/mapping.hpp"

namespace ferry {
namespace cuda {
namespace {

constexpr char kPtx[] =
#include <kernels_ptx.inc>
    ;
// In the order of `Driver::Kernel`.
constexpr std::array kKernelNames{"ferry_copy_runs", "ferry_copy_strided", "ferry_cast"};

struct Calls {
  const VendorLibrary& library;
#define X(name, arguments) VendorCall<Result arguments> name{library, #name};
  FERRY_CUDA_CALLS(X)
#undef X
  VendorCall<BatchCall12> cuMemcpyBatchAsync{library, "cuMemcpyBatchAsync"};
  VendorCall<BatchCall13> cuMemcpyBatchAsync_v2{library, "cuMemcpyBatchAsync_v2"};
};

Pointer pointer_to(const std::byte* memory) { return reinterpret_cast<Pointer>(memory); }

UniqueFd adopt(int fd) {
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  return UniqueFd::open([fd] { return fd; });
}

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
    if (attribute<unsigned>(kAttributeMemoryType, address) != kDeviceMemory) return std::nullopt;
    return attribute<int>(kAttributeDeviceOrdinal, address);
  }

  bool is_pinned(uint64_t low, uint64_t high) override {
    if (attribute<unsigned>(kAttributeMemoryType, low) != kHostMemory) return false;
    // A copy must lie within one registration.
    auto start = attribute<Pointer>(kAttributeRangeStart, low);
    auto nbytes = attribute<size_t>(kAttributeRangeSize, low);
    return start && nbytes && *start <= low && high - *start <= *nbytes;
  }

  std::optional<int> current_device() override {
    int index = 0;
    return cu_.cuCtxGetDevice(&index) == kSuccess ? std::optional(index) : std::nullopt;
  }

  int device_count() override {
    if (int count = count_) return count;
    int count = 0;
    call(cu_.cuInit, 0);
    call(cu_.cuDeviceGetCount, &count);
    return count_ = count;
  }

  Driver::Uuid uuid(int index) override {
    cuda::Uuid id{};
    if (cu_.cuDeviceGetUuid_v2) call(cu_.cuDeviceGetUuid_v2, &id, device(index));
    return std::bit_cast<Driver::Uuid>(id);
  }

  bool has_kernels() const override { return true; }

  bool importers_close_first() const override { return false; }

  std::optional<Block> block_holding(uint64_t address, uint64_t) override {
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

  void pin(std::byte* memory, uint64_t nbytes) override {
    call(cu_.cuMemHostRegister_v2, memory, nbytes, kPinnedForAllDevices);
  }

  void unpin(std::byte* memory) override { call(cu_.cuMemHostUnregister, memory); }

  bool connect_to(int index) override {
    std::pair devices(selected(), index);
    std::unique_lock lock(mutex_);
    bool first = connected_.insert(devices).second;
    lock.unlock();
    // Where this fails, the driver itself copies through the host.
    if (first) {
      try_blocking_call({Device::kCuda, devices.first}, [this, devices] {
        OnDevice selection({Device::kCuda, devices.first});
        cu_.cuCtxEnablePeerAccess(context(devices.second), 0);
      });
    }
    return true;
  }

  // With the highest priority, our kernels do not queue behind all the blocks of a long one.
  Stream make_stream() override {
    int lowest = 0, highest = 0;
    call(cu_.cuCtxGetStreamPriorityRange, &lowest, &highest);
    Stream stream = nullptr;
    call(cu_.cuStreamCreateWithPriority, &stream, kStreamNonBlocking, highest);
    return stream;
  }

  void start_runs(Path path, std::span<const Run> runs, Stream stream) override {
    bool batches = runs.size() > 1 && !path.pageable &&
                   (path.way != Way::kFromPeer || all_from_cuda_malloc(runs));
    if (batches && try_batch(runs, stream)) return;
    for (const Run& run : runs) start_run(path, run, stream);
  }

  // On the device, the 2D call may refuse a pitch that cuMemAllocPitch has not chosen.
  bool takes_as_matrix(const Copy& copy) override {
    return copy.path.touches_host() && copy.has_pitches();
  }

  void start_matrix(const Copy& copy, Stream stream) override {
    Copy2d rows{side_of(copy.from, copy.path.way == Way::kToDevice, copy.from_stride),
                side_of(copy.to, copy.path.way == Way::kToHost, copy.to_stride), copy.length,
                copy.count};
    call(cu_.cuMemcpy2DAsync_v2, &rows, stream);
  }

  void wait_for(Stream stream) override { call(cu_.cuStreamSynchronize, stream); }

  void load_kernels() override {
    Module module = nullptr;
    check(cu_.cuModuleLoadData.name(), cu_.cuModuleLoadData(&module, kPtx),
          "it needs a driver of CUDA 11.8 or later, with its libnvidia-ptxjitcompiler");
    std::array<Function, kKernelNames.size()> functions;
    for (size_t i = 0; i < functions.size(); ++i)
      call(cu_.cuModuleGetFunction, &functions[i], module, kKernelNames[i]);
    int index = selected();
    std::lock_guard lock(mutex_);
    kernels_[index] = functions;
  }

  void launch(const Launch& launch, Stream stream) override {
    int index = selected();
    std::unique_lock lock(mutex_);
    Function function = kernels_.at(index)[static_cast<size_t>(launch.kernel)];
    lock.unlock();
    const void* table = launch.table;
    void* arguments[] = {&table};
    call(cu_.cuLaunchKernel, function, launch.blocks_per_entry, launch.entries, 1, kThreadsPerBlock,
         1, 1, 0, stream, arguments, nullptr);
  }

  void call_in_order(void (*function)(void*), void* argument, Stream stream) override {
    call(cu_.cuLaunchHostFunc, stream, function, argument);
  }

  bool is_capturing(Stream stream) override {
    unsigned status = kNotCapturing;
    call(cu_.cuStreamIsCapturing, stream, &status);
    return status != kNotCapturing;
  }

  uint64_t id_of(Stream stream) override {
    unsigned long long id = reinterpret_cast<uintptr_t>(stream);
    if (cu_.cuStreamGetId) call(cu_.cuStreamGetId, stream, &id);  // It is new in CUDA 12.
    return id;
  }

  Event record(uint64_t stream) override {
    // Asking about an event that was captured would spoil the user's graph.
    if (is_capturing(reinterpret_cast<Stream>(stream)))
      throw Error(Code::kInvalid, "a transfer cannot be captured in a CUDA graph");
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
          "this GPU or container may not allow CUDA IPC");
    Handle handle{};
    std::memcpy(handle.data(), &exported, sizeof exported);
    return handle;
  }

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

  std::optional<Handle> identify_chunk(const Block& block) override {
    Chunk chunk = 0;
    if (!cu_.cuMemRetainAllocationHandle ||
        cu_.cuMemRetainAllocationHandle(&chunk, reinterpret_cast<void*>(block.address)) != kSuccess)
      return std::nullopt;
    ChunkProperties properties{};
    Result described = cu_.cuMemGetAllocationPropertiesFromHandle(&properties, chunk);
    cu_.cuMemRelease(chunk);
    auto mapping = attribute<uint64_t>(kAttributeBufferId, block.address);
    auto physical = attribute<uint64_t>(kAttributePhysicalId, block.address);
    if (described != kSuccess || !(properties.handle_types & kFileDescriptor) || !mapping ||
        !physical)
      return std::nullopt;
    return std::bit_cast<Handle>(std::array<uint64_t, sizeof(Handle) / 8>{*mapping, *physical});
  }

  UniqueFd export_chunk(const Block& block) override {
    Chunk chunk = 0;
    call(cu_.cuMemRetainAllocationHandle, &chunk, reinterpret_cast<void*>(block.address));
    int fd = -1;
    Result result = cu_.cuMemExportToShareableHandle(&fd, chunk, kFileDescriptor, 0);
    cu_.cuMemRelease(chunk);
    check(cu_.cuMemExportToShareableHandle.name(), result, "raise `ulimit -n`");
    return adopt(fd);
  }

  uint64_t import_chunks(std::span<const Block> chunks,
                         const std::function<UniqueFd(size_t)>& descriptor_of) override {
    uint64_t nbytes = chunks.back().end() - chunks.front().address;
    Pointer base = 0;
    call(cu_.cuMemAddressReserve, &base, nbytes, 0, 0, 0);
    Device here{Device::kCuda, selected()};
    std::vector<Block> mapped;
    Status status = attempt([&] {
      for (const Block& chunk : chunks) {
        map_chunk(descriptor_of(mapped.size()), base + (chunk.address - chunks.front().address),
                  chunk.nbytes);
        mapped.push_back(chunk);
      }
      Access access{{kOnDevice, here.index}, kReadWrite};
      check(cu_.cuMemSetAccess.name(), cu_.cuMemSetAccess(base, nbytes, &access, 1),
            "the two devices need peer access");
    });
    if (status.ok()) return base;
    start_blocking_call(here, [=, this] {
      OnDevice selection(here);
      unmap_chunks(mapped, base, nbytes);
    });
    throw Error(std::move(status));
  }

  void end_import_of_chunks(std::span<const Block> chunks, uint64_t address) override {
    unmap_chunks(chunks, address, chunks.back().end() - chunks.front().address);
  }

  std::optional<DmaBuf> export_dmabuf(uint64_t low, uint64_t high) override {
    bool sees_writes = orders_rdma_writes() || device_attribute(kDeviceFlushOptions) & kFlushByHost;
    std::optional<Block> block = block_holding(low, high);
    if (!block || !sees_writes || !device_attribute(kDeviceHasDmaBuf) ||
        !cu_.cuMemGetHandleForAddressRange)
      return std::nullopt;
    // The driver takes only whole pages of the host.
    uint64_t page = getpagesize(), start = block->address / page * page;
    int fd = -1;
    if (cu_.cuMemGetHandleForAddressRange(&fd, start, round_up(high, page) - start,
                                          kDmaBufDescriptor, 0) != kSuccess)
      return std::nullopt;
    return DmaBuf{adopt(fd), low - start};
  }

  void flush_rdma_writes() override {
    if (!orders_rdma_writes())
      call(cu_.cuFlushGPUDirectRDMAWrites, kFlushCurrentContext, kVisibleToOwner);
  }

  std::string pci_address() override {
    char text[32];
    std::snprintf(text, sizeof text, "%04x:%02x:%02x.0", device_attribute(kDevicePciDomain),
                  device_attribute(kDevicePciBus), device_attribute(kDevicePciDevice));
    return text;
  }

 private:
  bool orders_rdma_writes() { return device_attribute(kDeviceWriteOrdering) >= kVisibleToOwner; }

  // Zero if this driver does not know the attribute.
  unsigned device_attribute(unsigned which) {
    int value = 0;
    return cu_.cuDeviceGetAttribute(&value, which, selected()) == kSuccess ? value : 0;
  }

  // These calls name the direction, so that a stale device pointer cannot pass for host memory.
  void start_run(Path path, const Run& run, Stream stream) {
    switch (path.way) {
      case Way::kToDevice:
        return call(cu_.cuMemcpyHtoDAsync_v2, run.to, reinterpret_cast<void*>(run.from), run.nbytes,
                    stream);
      case Way::kToHost:
        return call(cu_.cuMemcpyDtoHAsync_v2, reinterpret_cast<void*>(run.to), run.from, run.nbytes,
                    stream);
      case Way::kWithin:
        return call(cu_.cuMemcpyDtoDAsync_v2, run.to, run.from, run.nbytes, stream);
      case Way::kFromPeer:
        return call(cu_.cuMemcpyPeerAsync, run.to, context(selected()), run.from,
                    context(path.peer), run.nbytes, stream);
    }
  }

  // False if this driver has no batches.
  bool try_batch(std::span<const Run> runs, Stream stream) {
    if (!cu_.cuMemcpyBatchAsync_v2 && !cu_.cuMemcpyBatchAsync) return false;
    size_t count = runs.size(), first = 0, failed = 0;
    std::vector<Pointer> to(count), from(count);
    std::vector<size_t> sizes(count);
    for (size_t i = 0; i < count; ++i)
      std::tie(to[i], from[i], sizes[i]) = std::tie(runs[i].to, runs[i].from, runs[i].nbytes);
    BatchAttributes attributes;
    Result result = cu_.cuMemcpyBatchAsync_v2
                        ? cu_.cuMemcpyBatchAsync_v2(to.data(), from.data(), sizes.data(), count,
                                                    &attributes, &first, 1, stream)
                        : cu_.cuMemcpyBatchAsync(to.data(), from.data(), sizes.data(), count,
                                                 &attributes, &first, 1, &failed, stream);
    if (result != kNotSupported) check(cu_.cuMemcpyBatchAsync.name(), result);
    return result == kSuccess;
  }

  // Between two GPUs, other memory may not be mapped on both, and only cuMemcpyPeerAsync copes.
  bool all_from_cuda_malloc(std::span<const Run> runs) {
    for (auto side : {&Run::to, &Run::from}) {
      Block known{0, 0};
      for (const Run& run : runs) {
        if (run.*side - known.address < known.nbytes) continue;
        std::optional<Block> block = block_holding(run.*side, 0);
        if (!block || !attribute<unsigned>(kAttributeHasIpcHandle, run.*side).value_or(0))
          return false;
        known = *block;
      }
    }
    return true;
  }

  void map_chunk(const UniqueFd& descriptor, Pointer address, uint64_t nbytes) {
    Chunk chunk = 0;
    call(cu_.cuMemImportFromShareableHandle, &chunk,
         reinterpret_cast<void*>(intptr_t{descriptor.get()}), kFileDescriptor);
    Result result = cu_.cuMemMap(address, nbytes, 0, chunk, 0);
    cu_.cuMemRelease(chunk);  // The mapping keeps the memory.
    check(cu_.cuMemMap.name(), result);
  }

  void unmap_chunks(std::span<const Block> chunks, Pointer base, uint64_t reserved) {
    for (const Block& chunk : chunks)
      call(cu_.cuMemUnmap, base + (chunk.address - chunks.front().address), chunk.nbytes);
    call(cu_.cuMemAddressFree, base, reserved);
  }

  template <class T>
  std::optional<T> attribute(unsigned which, uint64_t address) const {
    T value{};
    bool known = cu_.cuPointerGetAttribute(&value, which, address) == kSuccess;
    return known ? std::optional(value) : std::nullopt;
  }

  int selected() {
    int index = 0;
    call(cu_.cuCtxGetDevice, &index);
    return index;
  }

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
    std::unique_lock lock(mutex_);
    if (Context known = contexts_[index]) return known;
    // Starting a context is slow, and two threads that do so get the same one.
    lock.unlock();
    Context context = nullptr;
    call(cu_.cuDevicePrimaryCtxRetain, &context, device(index));
    lock.lock();
    return contexts_[index] = context;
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
  std::atomic<int> count_{0};
  std::mutex mutex_;
  std::map<int, Context> contexts_;
  std::map<int, std::array<Function, kKernelNames.size()>> kernels_;
  std::set<std::pair<int, int>> connected_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Driver> make_cuda_driver(const VendorLibrary& library) {
  return std::make_unique<cuda::CudaDriver>(library);
}

}  // namespace ferry

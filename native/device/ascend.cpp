#include <atomic>
#include <map>
#include <mutex>

#include "device/ascend_abi.hpp"
#include "device/blocking_calls.hpp"
#include "device/staging.hpp"
#include "device/vendors.hpp"
#include "memory/mapping.hpp"

namespace ferry {
namespace ascend {
namespace {

constexpr uint64_t kRelayBytes = Staging::kBytes;
// Copying a longer gap along costs more than another call.
constexpr uint64_t kMaxRelayedGap = 64 * KiB;

struct Calls {
  const VendorLibrary& library;
#define X(name, arguments) VendorCall<Result arguments> name{library, #name};
  FERRY_ASCEND_CALLS(X)
#undef X
  VendorCall<const char*()> aclGetRecentErrMsg{library, "aclGetRecentErrMsg"};
};

void* pointer_to(uint64_t address) { return reinterpret_cast<void*>(address); }

uint64_t address_of(const void* memory) { return reinterpret_cast<uintptr_t>(memory); }

const char* remedy_for(Result result) {
  if (result == kOutOfMemory) return "free some device memory, or ask for less";
  if (result == kBadDevice) return "check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES";
  return "check that the memory and the stream are still valid, that this process was not forked "
         "from one that used the NPU, and see CANN's log";
}

class AscendDriver final : public Driver {
 public:
  explicit AscendDriver(const VendorLibrary& library) : acl_{library} {}

  std::optional<int> device_holding(uint64_t address) override {
    std::optional<PointerAttributes> found = attributes_of(address);
    return found && found->location == kOnDevice ? std::optional<int>(found->device) : std::nullopt;
  }

  // If pageable memory lies between the two ends, a copy is merely over when its call returns.
  bool is_pinned(uint64_t low, uint64_t high) override {
    return std::ranges::all_of(std::array{low, high - 1}, [this](uint64_t address) {
      std::optional<PointerAttributes> found = attributes_of(address);
      return found && found->location == kOnHost;
    });
  }

  std::optional<int> current_device() override {
    int32_t index = 0;
    return acl_.aclrtGetDevice(&index) == kSuccess ? std::optional(index) : std::nullopt;
  }

  int device_count() override {
    if (int count = count_) return count;
    Result started = acl_.aclInit(nullptr);
    if (started != kInitializedTwice) check(acl_.aclInit.name(), started);
    uint32_t count = 0;
    call(acl_.aclrtGetDeviceCount, &count);
    return count_ = count;
  }

  Uuid uuid(int) override { return {}; }

  bool importers_close_first() const override { return true; }

  std::optional<Block> block_holding(uint64_t low, uint64_t high) override {
    if (!acl_.aclrtMemGetAddressRange) return pages_holding(low, high);  // Before CANN 9.
    void* base = nullptr;
    size_t nbytes = 0;
    if (acl_.aclrtMemGetAddressRange(pointer_to(low), &base, &nbytes) != kSuccess) return {};
    return Block{address_of(base), nbytes};
  }

  std::byte* allocate(uint64_t nbytes) override {
    void* memory = nullptr;
    call(acl_.aclrtMalloc, &memory, nbytes, kHugePagesFirst);
    std::lock_guard lock(mutex_);
    allocations_[address_of(memory)] = {address_of(memory), nbytes};
    return static_cast<std::byte*>(memory);
  }

  // Exported memory may be freed only after its keys are closed, so `end_export` frees that.
  void free(std::byte* memory) override {
    int index = current_device().value_or(0);
    std::unique_lock lock(mutex_);
    Block block = allocations_.at(address_of(memory));
    bool exported = std::ranges::any_of(exports_, [&](const auto& each) {
      return each.second.address < block.end() && block.address < each.second.end();
    });
    if (exported) return void(unfreed_.emplace(memory, index));
    allocations_.erase(block.address);
    lock.unlock();
    call(acl_.aclrtFree, memory);
  }

  std::byte* allocate_pinned(uint64_t nbytes) override {
    void* memory = nullptr;
    call(acl_.aclrtMallocHost, &memory, nbytes);
    return static_cast<std::byte*>(memory);
  }

  void pin(std::byte* memory, uint64_t nbytes) override {
    call(acl_.aclrtHostRegisterV2, memory, nbytes, kRegisterPinned);
  }

  void unpin(std::byte* memory) override { call(acl_.aclrtHostUnregister, memory); }

  // While one thread is still connecting two devices, the others go through the host.
  bool connect_to(int index) override {
    int here = current_device().value_or(0);
    std::unique_lock lock(mutex_);
    auto [entry, fresh] = connected_.try_emplace({here, index}, false);
    if (!fresh) return entry->second;
    lock.unlock();
    bool connected = open_towards(here, index) && open_towards(index, here);
    lock.lock();
    return entry->second = connected;
  }

  Driver::Stream make_stream() override {
    auto queue = std::make_unique<Queue>();
    call(acl_.aclrtCreateStream, &queue->stream);
    return queue.release();
  }

  void start_runs(Path path, std::span<const Run> runs, Driver::Stream stream) override {
    auto& queue = *static_cast<Queue*>(stream);
    for (const Run& run : runs) {
      bool asynchronous =
          path.touches_host() ? !path.pageable : (run.to | run.from) % kCopyAlignment == 0;
      if ((path.way == Way::kToHost || !asynchronous) && is_imported(run.from)) {
        relay_run(queue, path, run);
      } else if (asynchronous) {
        call(acl_.aclrtMemcpyAsync, pointer_to(run.to), run.nbytes, pointer_to(run.from),
             run.nbytes, kind_of(path), queue.stream);
      } else {
        call(acl_.aclrtMemcpy, pointer_to(run.to), run.nbytes, pointer_to(run.from), run.nbytes,
             kind_of(path));
      }
    }
  }

  bool takes_as_matrix(const Copy& copy) override {
    if (!acl_.aclrtMemcpy2dAsync || !copy.has_pitches() || copy.path.pageable ||
        copy.length > kMaxMatrixWidth || copy.count > kMaxMatrixHeight)
      return false;
    uint64_t bits = address_of(copy.to) | address_of(copy.from) | copy.to_stride | copy.from_stride;
    return copy.path.touches_host() ||
           (copy.path.way == Way::kWithin && has_matrices_within_ && bits % kCopyAlignment == 0);
  }

  void start_matrix(const Copy& copy, Driver::Stream stream) override {
    auto& queue = *static_cast<Queue*>(stream);
    if (copy.path.way == Way::kToHost && is_imported(address_of(copy.from)))
      return relay_matrix(queue, copy);
    Result result =
        acl_.aclrtMemcpy2dAsync(copy.to, copy.to_stride, copy.from, copy.from_stride, copy.length,
                                copy.count, kind_of(copy.path), queue.stream);
    if (result == kSuccess || copy.path.touches_host())
      return check(acl_.aclrtMemcpy2dAsync.name(), result);
    // Only some chips and versions of CANN have this copy within a device.
    has_matrices_within_ = false;
    start_each_run(copy, queue);
  }

  void wait_for(Driver::Stream stream) override {
    call(acl_.aclrtSynchronizeStream, static_cast<Queue*>(stream)->stream);
  }

  Event record(uint64_t stream) override {
    Event event = nullptr;
    call(acl_.aclrtCreateEvent, &event);
    Result result = acl_.aclrtRecordEvent(event, pointer_to(stream));
    if (result != kSuccess) forget(event);
    check(acl_.aclrtRecordEvent.name(), result);
    return event;
  }

  bool has_happened(Event event) override {
    int status = 0;
    call(acl_.aclrtQueryEventStatus, event, &status);
    return status == kEventComplete;
  }

  void forget(Event event) override { acl_.aclrtDestroyEvent(event); }

  Handle export_block(const Block& block) override {
    Handle key{};
    check(acl_.aclrtIpcMemGetExportKey.name(),
          acl_.aclrtIpcMemGetExportKey(pointer_to(block.address), block.nbytes, key.data(),
                                       kKeyBytes, kExportToAnyProcess),
          "sharing device memory needs CANN 8.3 or later");
    std::lock_guard lock(mutex_);
    exports_.emplace(key, block);
    return key;
  }

  void end_export(const Handle& key) override {
    Result result = acl_.aclrtIpcMemClose(key.data());
    std::unique_lock lock(mutex_);
    exports_.erase(exports_.find(key));
    auto unfreed = std::exchange(unfreed_, {});
    lock.unlock();
    for (auto [memory, index] : unfreed) {
      Device device{Device::kNpu, index};
      start_blocking_call(device, [device, memory] { OnDevice(device)->free(memory); });
    }
    check(acl_.aclrtIpcMemClose.name(), result);
  }

  uint64_t import_block(const Handle& handle, uint64_t nbytes) override {
    Handle key = handle;
    key.back() = 0;
    void* memory = nullptr;
    check(acl_.aclrtIpcMemImportByKey.name(),
          acl_.aclrtIpcMemImportByKey(&memory, key.data(), kImportWithPeerAccess),
          "the two devices need peer access");
    std::lock_guard lock(mutex_);
    imports_[address_of(memory)] = nbytes;
    return address_of(memory);
  }

  void end_import(const Handle& handle, uint64_t address) override {
    Handle key = handle;
    key.back() = 0;
    std::unique_lock lock(mutex_);
    imports_.erase(address);
    lock.unlock();
    call(acl_.aclrtIpcMemClose, key.data());
  }

 private:
  struct Queue {
    ascend::Stream stream = nullptr;
    std::byte* relay = nullptr;
  };

  static int kind_of(Path path) {
    if (!path.touches_host()) return kDeviceToDevice;
    return path.way == Way::kToDevice ? kHostToDevice : kDeviceToHost;
  }

  // Before CANN 8.5, only the runtime's own call can be relied on.
  std::optional<PointerAttributes> attributes_of(uint64_t address) const {
    if (RuntimePointerAttributes found{}; acl_.rtPointerGetAttributes) {
      if (acl_.rtPointerGetAttributes(&found, pointer_to(address)) != kSuccess) return {};
      return PointerAttributes{found.device, found.location, found.page_bytes, {}};
    }
    PointerAttributes found{};
    bool known = acl_.aclrtPointerGetAttributes &&
                 acl_.aclrtPointerGetAttributes(pointer_to(address), &found) == kSuccess;
    return known ? std::optional(found) : std::nullopt;
  }

  // A hole between the two ends goes unnoticed here, and fails the copy.
  std::optional<Block> pages_holding(uint64_t low, uint64_t high) const {
    std::optional<PointerAttributes> first = attributes_of(low), last = attributes_of(high - 1);
    if (!first || !last || last->location != kOnDevice || last->device != first->device) return {};
    uint64_t start = low - low % std::max(first->page_bytes, 1u);
    return Block{start, round_up(high, std::max(last->page_bytes, 1u)) - start};
  }

  void* select(int index) override {
    Context before = nullptr;
    acl_.aclrtGetCurrentContext(&before);
    enter(index);
    return before;
  }

  // A thread that had no context keeps ours: there is no call to unset one.
  void deselect(void* before) override {
    if (before != nullptr) acl_.aclrtSetCurrentContext(before);
  }

  void enter(int index) {
    std::unique_lock lock(mutex_);
    Context context = contexts_[index];
    lock.unlock();
    if (context != nullptr) return call(acl_.aclrtSetCurrentContext, context);
    call(acl_.aclrtSetDevice, index);
    call(acl_.aclrtGetCurrentContext, &context);
    lock.lock();
    contexts_[index] = context;
  }

  bool open_towards(int from, int to) {
    int32_t possible = 0;
    if (acl_.aclrtDeviceCanAccessPeer(&possible, from, to) != kSuccess || !possible) return false;
    Context before = nullptr;
    acl_.aclrtGetCurrentContext(&before);
    enter(from);
    bool opened = acl_.aclrtDeviceEnablePeerAccess(to, 0) == kSuccess;
    deselect(before);
    return opened;
  }

  bool is_imported(uint64_t address) {
    std::lock_guard lock(mutex_);
    auto after = imports_.upper_bound(address);
    if (after == imports_.begin()) return false;
    auto [start, nbytes] = *std::prev(after);
    return address - start < nbytes;
  }

  void start_each_run(const Copy& copy, Queue& queue) {
    for (uint64_t i = 0; i < copy.count; ++i) {
      Run run = copy.run(i);
      start_runs(copy.path, {&run, 1}, &queue);
    }
  }

  // Memory imported from another device takes only asynchronous copies to this one, and those need
  // aligned addresses. Other copies pass through the relay buffer. Returns where the bytes are.
  uint64_t fill_relay(Queue& queue, uint64_t from, uint64_t nbytes) {
    if (queue.relay == nullptr) queue.relay = allocate(kRelayBytes + kCopyAlignment);
    uint64_t lead = from % kCopyAlignment;
    call(acl_.aclrtMemcpyAsync, queue.relay, lead + nbytes, pointer_to(from - lead), lead + nbytes,
         kDeviceToDevice, queue.stream);
    wait_for(&queue);
    return address_of(queue.relay) + lead;
  }

  void relay_run(Queue& queue, Path path, const Run& run) {
    for (uint64_t done = 0; done < run.nbytes; done += kRelayBytes) {
      uint64_t nbytes = std::min<uint64_t>(run.nbytes - done, kRelayBytes);
      Run onward{run.to + done, fill_relay(queue, run.from + done, nbytes), nbytes};
      start_runs(path, {&onward, 1}, &queue);
      wait_for(&queue);
    }
  }

  // Takes as many runs at a time as fit in the relay buffer with their gaps.
  void relay_matrix(Queue& queue, Copy copy) {
    uint64_t stride = copy.from_stride;
    if (stride > copy.length + kMaxRelayedGap || copy.length > kRelayBytes)
      return start_each_run(copy, queue);
    for (uint64_t left = copy.count; left > 0; left -= copy.count) {
      copy.count = std::min(left, (kRelayBytes - copy.length) / stride + 1);
      uint64_t reach = (copy.count - 1) * stride + copy.length;
      Copy onward = copy;
      onward.from =
          static_cast<std::byte*>(pointer_to(fill_relay(queue, address_of(copy.from), reach)));
      start_matrix(onward, &queue);
      wait_for(&queue);
      copy.from += copy.count * stride;
      copy.to += copy.count * copy.to_stride;
    }
  }

  void check(const char* name, Result result, const char* remedy = nullptr) const {
    if (result == kSuccess) return;
    std::string cause = "error " + std::to_string(result);
    const char* words = acl_.aclGetRecentErrMsg ? acl_.aclGetRecentErrMsg() : nullptr;
    if (words != nullptr && *words != 0) cause += std::string(" (") + words + ")";
    acl_.library.fail(name, cause, remedy != nullptr ? remedy : remedy_for(result),
                      result == kOutOfMemory ? Code::kNoMemory : Code::kUnavailable);
  }

  template <class Call, class... Arguments>
  void call(const Call& function, Arguments... arguments) const {
    check(function.name(), function(arguments...));
  }

  const Calls acl_;
  std::atomic<int> count_{0};
  std::atomic<bool> has_matrices_within_{true};

  std::mutex mutex_;
  std::map<int, Context> contexts_;
  std::map<std::pair<int, int>, bool> connected_;
  std::map<uint64_t, Block> allocations_;  // Ours, by address.
  std::map<std::byte*, int> unfreed_;      // The device of each.
  std::multimap<Handle, Block> exports_;
  std::map<uint64_t, uint64_t> imports_;  // Sizes, by address.
};

}  // namespace
}  // namespace ascend

std::unique_ptr<Driver> make_ascend_driver(const VendorLibrary& library) {
  return std::make_unique<ascend::AscendDriver>(library);
}

}  // namespace ferry

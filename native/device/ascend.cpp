#include <map>
#include <mutex>

#include "device/ascend_abi.hpp"
#include "device/staging.hpp"
#include "device/vendors.hpp"

namespace ferry {
namespace ascend {
namespace {

// Copies to the host go to a staging buffer, so no run is longer.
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
    PointerAttributes attributes{};
    bool found = acl_.aclrtPointerGetAttributes &&
                 acl_.aclrtPointerGetAttributes(pointer_to(address), &attributes) == kSuccess &&
                 attributes.location == kOnDevice;
    return found ? std::optional<int>(attributes.device) : std::nullopt;
  }

  std::optional<int> current_device() override {
    int32_t index = 0;
    return acl_.aclrtGetDevice(&index) == kSuccess ? std::optional(index) : std::nullopt;
  }

  int device_count() override {
    std::lock_guard lock(mutex_);
    if (contexts_.empty()) {
      Result started = acl_.aclInit(nullptr);
      if (started != kInitializedTwice) check(acl_.aclInit.name(), started);
      uint32_t count = 0;
      call(acl_.aclrtGetDeviceCount, &count);
      contexts_.resize(count);
    }
    return contexts_.size();
  }

  Uuid uuid(int) override { return {}; }

  bool imports_may_linger() const override { return false; }

  std::optional<Block> block_holding(uint64_t address) override {
    void* base = nullptr;
    size_t nbytes = 0;
    if (acl_.aclrtMemGetAddressRange(pointer_to(address), &base, &nbytes) != kSuccess) return {};
    return Block{address_of(base), nbytes};
  }

  std::byte* allocate(uint64_t nbytes) override {
    void* memory = nullptr;
    call(acl_.aclrtMalloc, &memory, nbytes, kHugePagesFirst);
    return static_cast<std::byte*>(memory);
  }

  void free(std::byte* memory) override { call(acl_.aclrtFree, memory); }

  std::byte* allocate_pinned(uint64_t nbytes) override {
    void* memory = nullptr;
    call(acl_.aclrtMallocHost, &memory, nbytes);
    return static_cast<std::byte*>(memory);
  }

  bool connect_to(int index) override {
    int here = current_device().value_or(0);
    std::lock_guard lock(mutex_);
    auto [entry, fresh] = connected_.try_emplace({here, index}, false);
    if (fresh) entry->second = open_towards(here, index) && open_towards(index, here);
    return entry->second;
  }

  Driver::Stream make_stream() override {
    auto queue = std::make_unique<Queue>();
    call(acl_.aclrtCreateStream, &queue->stream);
    return queue.release();
  }

  void start(const Copy& copy, Driver::Stream stream) override {
    auto& queue = *static_cast<Queue*>(stream);
    bool relayed = copy.way == Way::kToHost && is_imported(copy.from);
    int kind = copy.way == Way::kToDevice ? kHostToDevice
               : copy.way == Way::kToHost ? kDeviceToHost
                                          : kDeviceToDevice;
    if (relayed) return relay(queue, copy);
    if (copy.is_matrix() && copy.pinned && acl_.aclrtMemcpy2dAsync)
      return start_matrix(queue, copy, kind);
    for_each_run(copy, [&](std::byte* to, const std::byte* from) {
      bool aligned = (address_of(to) | address_of(from)) % kCopyAlignment == 0;
      if (copy.way == Way::kAcross ? aligned : copy.pinned) {
        call(acl_.aclrtMemcpyAsync, to, copy.length, from, copy.length, kind, queue.stream);
      } else {
        call(acl_.aclrtMemcpy, to, copy.length, from, copy.length, kind);
      }
    });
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

  // A block has one key, however many regions lie in it.
  Handle export_block(const Block& block) override {
    std::lock_guard lock(mutex_);
    if (!exports_.contains(block.address)) {
      Handle key{};
      check(acl_.aclrtIpcMemGetExportKey.name(),
            acl_.aclrtIpcMemGetExportKey(pointer_to(block.address), block.nbytes, key.data(),
                                         kKeyBytes, kExportToAnyProcess),
            "only whole pages can be exported, so allocate 2 MiB or more at a time");
      exports_[block.address].key = key;
    }
    Export& exported = exports_[block.address];
    ++exported.users;
    return exported.key;
  }

  void end_export(const Block& block) override {
    std::lock_guard lock(mutex_);
    if (--exports_.at(block.address).users > 0) return;
    call(acl_.aclrtIpcMemClose, exports_.extract(block.address).mapped().key.data());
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

  struct Export {
    Handle key;
    size_t users = 0;
  };

  void* select(int index) override {
    Context before = nullptr;
    acl_.aclrtGetCurrentContext(&before);
    std::lock_guard lock(mutex_);
    enter(index);
    return before;
  }

  // A thread that had no context keeps ours: there is no call to unset one.
  void deselect(void* before) override {
    if (before != nullptr) acl_.aclrtSetCurrentContext(before);
  }

  // The caller must hold the lock.
  void enter(int index) {
    Context& context = contexts_.at(index);
    if (context != nullptr) return call(acl_.aclrtSetCurrentContext, context);
    call(acl_.aclrtSetDevice, index);
    call(acl_.aclrtGetCurrentContext, &context);
  }

  // The caller must hold the lock.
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

  bool is_imported(const std::byte* memory) {
    std::lock_guard lock(mutex_);
    auto after = imports_.upper_bound(address_of(memory));
    if (after == imports_.begin()) return false;
    auto [address, nbytes] = *std::prev(after);
    return address_of(memory) - address < nbytes;
  }

  void start_matrix(Queue& queue, const Copy& copy, int kind) {
    call(acl_.aclrtMemcpy2dAsync, copy.to, copy.to_stride, copy.from, copy.from_stride, copy.length,
         copy.count, kind, queue.stream);
  }

  // Memory imported from another device cannot be copied straight to the host, so it passes
  // through this one, with as many runs at a time as fit there with their gaps.
  void relay(Queue& queue, Copy copy) {
    if (queue.relay == nullptr) queue.relay = allocate(kRelayBytes);
    uint64_t stride = std::max<int64_t>(copy.from_stride, 1);
    bool sparse = stride > copy.length + kMaxRelayedGap;
    for (uint64_t left = copy.count; left > 0; left -= copy.count) {
      copy.count = sparse ? 1 : std::min(left, (kRelayBytes - copy.length) / stride + 1);
      uint64_t reach = (copy.count - 1) * stride + copy.length;
      call(acl_.aclrtMemcpy, queue.relay, reach, copy.from, reach, kDeviceToDevice);
      Copy onward = copy;
      onward.from = queue.relay;
      start(onward, &queue);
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
  std::mutex mutex_;
  std::vector<Context> contexts_;
  std::map<std::pair<int, int>, bool> connected_;
  std::map<uint64_t, Export> exports_;
  std::map<uint64_t, uint64_t> imports_;  // Sizes, by address.
};

}  // namespace
}  // namespace ascend

std::unique_ptr<Driver> make_ascend_driver(const VendorLibrary& library) {
  return std::make_unique<ascend::AscendDriver>(library);
}

}  // namespace ferry

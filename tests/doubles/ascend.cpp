// A double of libascendcl. CANN's headers may not be copied, so it is written from their
// documentation, apart from our own declarations, and enforces the limits stated there.

#include "accelerator.hpp"

namespace {

constexpr int kBadParameter = 100000, kNotStarted = 100001, kStartedTwice = 100002;
constexpr int kBadArgument = 107000, kBadDevice = 107001, kNoContext = 107002;
constexpr int kUnsupported = 207000, kNoMemory = 207001;
constexpr int kToDevice = 1, kToHost = 2, kAcross = 3;
constexpr size_t kKeyBytes = 65, kPage = 4096;

struct Context {
  int device;
};

struct Attributes {
  uint32_t id;
  int type;
  uint32_t page_bytes;
  uint32_t reserved[4];
};

Context contexts[kDevices] = {{0}, {1}};
thread_local Context* current = nullptr;

struct RuntimeAttributes {
  int memory_type;
  int location;
  uint32_t device;
  uint32_t page_bytes;
};

struct Key {
  uintptr_t address;
  int fd;
  long number;
};

auto& exports = *new std::map<std::string, Key>;
auto& imports = *new std::map<std::string, uintptr_t>;
auto& peers = *new std::set<std::pair<int, int>>;

uintptr_t address_of(const void* memory) { return reinterpret_cast<uintptr_t>(memory); }

int location_of(const void* memory) {
  return allocation_at(address_of(memory)) ? 1 : is_pinned(memory, 1) ? 0 : 2;
}

bool is_from_another_device(const End& end) {
  return end.allocation && end.allocation->imported_from >= 0 &&
         end.allocation->imported_from != end.allocation->device;
}

// An importer locks the byte of the memory's file that has its key's number.
flock byte_of_key(long number, short type) { return {type, SEEK_SET, number, 1}; }

// Returns an error, or fills in both ends.
int plan(End& to, End& from, void* dst, size_t room, const void* src, size_t nbytes, int kind) {
  if (nbytes > room || kind < kToDevice || kind > kAcross) return kBadArgument;
  to = kind == kToHost ? End::host(dst) : End::device(address_of(dst), nbytes);
  from = kind == kToDevice ? End::host(src) : End::device(address_of(src), nbytes);
  if (to.bytes == nullptr || from.bytes == nullptr) return kBadArgument;
  if (kind == kAcross) {
    int here = to.allocation->device, there = from.allocation->device;
    bool connected = peers.contains({here, there}) && peers.contains({there, here});
    return here == there || connected ? 0 : kUnsupported;
  }
  return is_from_another_device(to) || is_from_another_device(from) ? kUnsupported : 0;
}

}  // namespace

#define STARTED                                           \
  if (machine.started_by != getpid()) return kNotStarted; \
  Lock lock(machine.mutex);                               \
  if (int fault = enter(__func__)) return fault
#define IN_CONTEXT \
  STARTED;         \
  if (current == nullptr) return kNoContext

EXPORT int aclInit(const char*) {
  if (machine.started_by != 0) return kStartedTwice;
  Lock lock(machine.mutex);
  if (int fault = enter(__func__)) return fault;
  return machine.started_by = getpid(), 0;
}

EXPORT const char* aclGetRecentErrMsg() { return nullptr; }

EXPORT int aclrtGetDeviceCount(uint32_t* count) {
  STARTED;
  return *count = kDevices, 0;
}

EXPORT int aclrtSetDevice(int32_t device) {
  STARTED;
  if (device < 0 || device >= kDevices) return kBadDevice;
  ++machine.counts["contexts on " + std::to_string(device)];
  return current = &contexts[device], 0;
}

EXPORT int aclrtGetDevice(int32_t* device) {
  IN_CONTEXT;
  return *device = current->device, 0;
}

EXPORT int aclrtGetCurrentContext(void** context) {
  IN_CONTEXT;
  return *context = current, 0;
}

EXPORT int aclrtSetCurrentContext(void* context) {
  STARTED;
  if (context == nullptr) return kBadParameter;
  return current = static_cast<Context*>(context), 0;
}

EXPORT int aclrtDeviceCanAccessPeer(int32_t* possible, int32_t device, int32_t peer) {
  STARTED;
  return *possible = device != peer, 0;
}

EXPORT int aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t flags) {
  IN_CONTEXT;
  if (flags != 0 || peer == current->device) return kBadArgument;
  return peers.emplace(current->device, peer), 0;
}

EXPORT int aclrtPointerGetAttributes(const void* memory, Attributes* attributes) {
  STARTED;
  auto found = allocation_at(address_of(memory));
  *attributes = {found ? static_cast<uint32_t>(found->device) : 0, location_of(memory), kPage, {}};
  return 0;
}

// It is libruntime's, on which the real library depends.
EXPORT int rtPointerGetAttributes(RuntimeAttributes* attributes, const void* memory) {
  STARTED;
  auto found = allocation_at(address_of(memory));
  *attributes = {found ? 2 : 1, location_of(memory),
                 found ? static_cast<uint32_t>(found->device) : 0, kPage};
  return 0;
}

EXPORT int aclrtMemGetAddressRange(void* memory, void** base, size_t* nbytes) {
  IN_CONTEXT;
  auto found = allocation_at(address_of(memory));
  if (!found) return kBadArgument;
  return *base = reinterpret_cast<void*>(found->address), *nbytes = found->nbytes, 0;
}

EXPORT int aclrtMalloc(void** memory, size_t nbytes, int policy) {
  IN_CONTEXT;
  if (nbytes == 0 || policy < 0 || policy > 7) return kBadParameter;
  *memory =
      reinterpret_cast<void*>(allocate((nbytes + kPage - 1) / kPage * kPage, current->device));
  return *memory != nullptr ? 0 : kNoMemory;
}

EXPORT int aclrtFree(void* memory) {
  IN_CONTEXT;
  wait_for_kernels(lock, current->device);
  for (const auto& [_, exported] : exports) {
    machine.counts["freed while exported"] += exported.address == address_of(memory);
  }
  return release(address_of(memory), false) ? 0 : kBadArgument;
}

// Only 64 bytes of alignment are promised.
EXPORT int aclrtMallocHost(void** memory, size_t nbytes) {
  IN_CONTEXT;
  return *memory = static_cast<char*>(allocate_pinned(nbytes + 64)) + 64, 0;
}

EXPORT int aclrtHostRegisterV2(void* memory, uint64_t nbytes, uint32_t) {
  IN_CONTEXT;
  if (address_of(memory) % kPage != 0 || is_pinned(memory, 1)) return kBadArgument;
  return pin(memory, nbytes), 0;
}

EXPORT int aclrtHostUnregister(void* memory) {
  IN_CONTEXT;
  return unpin(memory) ? 0 : kBadArgument;
}

EXPORT int aclrtCreateStream(void** stream) {
  IN_CONTEXT;
  return *stream = make_stream(current->device), 0;
}

EXPORT int aclrtDestroyStream(void* stream) {
  IN_CONTEXT;
  return machine.streams.erase(static_cast<Stream*>(stream)) != 0 ? 0 : kBadArgument;
}

EXPORT int aclrtSynchronizeStream(void* handle) {
  if (machine.started_by != getpid()) return kNotStarted;
  Lock lock(machine.mutex);
  if (current == nullptr) return kNoContext;
  Stream* stream = stream_of(handle, current->device);
  if (stream == nullptr) return kBadArgument;
  // A stream that reports a failure has no work left.
  int fault = enter(__func__);
  fault != 0 ? stream->queue.clear() : drain(lock, *stream);
  return fault;
}

EXPORT int aclrtMemcpy(void* dst, size_t room, const void* src, size_t nbytes, int kind) {
  IN_CONTEXT;
  End to{}, from{};
  if (int error = plan(to, from, dst, room, src, nbytes, kind)) return error;
  if (is_from_another_device(to) || is_from_another_device(from)) return kUnsupported;
  note_slow_call();
  return copy_now(to, from, nbytes), 0;
}

EXPORT int aclrtMemcpyAsync(void* dst, size_t room, const void* src, size_t nbytes, int kind,
                            void* handle) {
  IN_CONTEXT;
  End to{}, from{};
  if (int error = plan(to, from, dst, room, src, nbytes, kind)) return error;
  Stream* stream = stream_of(handle, current->device);
  bool allowed = kind == kAcross ? (address_of(dst) | address_of(src)) % 64 == 0
                                 : is_pinned(kind == kToHost ? dst : src, nbytes);
  if (stream == nullptr || !allowed) return kBadArgument;
  return enqueue(*stream, [=] { copy_now(to, from, nbytes); }), 0;
}

EXPORT int aclrtMemcpy2dAsync(void* dst, size_t dst_pitch, const void* src, size_t src_pitch,
                              size_t width, size_t rows, int kind, void* handle) {
  IN_CONTEXT;
  if (rows == 0 || width > std::min(dst_pitch, src_pitch)) return kBadArgument;
  End to{}, from{};
  if (int error = plan(to, from, dst, width, src, width, kind)) return error;
  to.pitch = dst_pitch;
  from.pitch = src_pitch;
  for (auto [end, memory] : {std::pair<End*, const void*>(&to, dst), {&from, src}}) {
    size_t reach = end->pitch * (rows - 1) + width;
    if (end->allocation ? !allocation_at(address_of(memory), reach) : !is_pinned(memory, reach))
      return kBadArgument;
  }
  Stream* stream = stream_of(handle, current->device);
  if (stream == nullptr || (kind == kAcross && to.allocation->device != from.allocation->device))
    return kBadArgument;
  return enqueue(*stream, [=] { copy_now(to, from, width, rows); }), 0;
}

EXPORT int aclrtCreateEvent(void** event) {
  IN_CONTEXT;
  return *event = make_event(current->device), 0;
}

EXPORT int aclrtRecordEvent(void* handle, void* on) {
  IN_CONTEXT;
  auto* event = static_cast<Event*>(handle);
  Stream* stream = machine.events.contains(event) ? stream_of(on, event->device) : nullptr;
  if (stream == nullptr) return kBadArgument;
  return record(*event, *stream), 0;
}

EXPORT int aclrtQueryEventStatus(void* handle, int* status) {
  IN_CONTEXT;
  auto* event = static_cast<Event*>(handle);
  if (!machine.events.contains(event)) return kBadArgument;
  return *status = has_happened(*event), 0;
}

EXPORT int aclrtDestroyEvent(void* event) {
  IN_CONTEXT;
  return destroy_event(static_cast<Event*>(event)) ? 0 : kBadArgument;
}

// Flag 0 would need a list of importers, which is not modelled.
EXPORT int aclrtIpcMemGetExportKey(void* memory, size_t nbytes, char* key, size_t key_bytes,
                                   uint64_t flags) {
  IN_CONTEXT;
  auto found = allocation_at(address_of(memory), nbytes);
  if (!found || !found->exportable || (address_of(memory) | nbytes) % kPage != 0 ||
      key_bytes != kKeyBytes || flags != 1) {
    return kBadArgument;
  }
  Name name = name_of(*found, fcntl(found->fd, F_DUPFD_CLOEXEC, 0));
  std::snprintf(key, kKeyBytes, "%lx %x %x %lx %lx %lx %lx", name.pid, name.fd, name.device,
                name.inode, name.nbytes, machine.counts[__func__],
                address_of(memory) - found->address);
  exports[key] = {found->address, name.fd, machine.counts[__func__]};
  ++machine.counts["open exports"];
  return 0;
}

EXPORT int aclrtIpcMemImportByKey(void** memory, const char* key, uint64_t flags) {
  IN_CONTEXT;
  Name name;
  long number, offset;
  if (std::sscanf(key, "%lx %x %x %lx %lx %lx %lx", &name.pid, &name.fd, &name.device, &name.inode,
                  &name.nbytes, &number, &offset) != 7 ||
      imports.contains(key) || (name.device != current->device && flags != 1)) {
    return kBadArgument;
  }
  auto opened = import(name, current->device);
  if (!opened) return kBadArgument;
  flock in_use = byte_of_key(number, F_RDLCK);
  fcntl(opened->fd, F_OFD_SETLK, &in_use);
  return *memory = reinterpret_cast<void*>((imports[key] = opened->address) + offset), 0;
}

EXPORT int aclrtIpcMemClose(const char* key) {
  IN_CONTEXT;
  if (auto imported = imports.extract(key))
    return release(imported.mapped(), true) ? 0 : kBadArgument;
  auto exported = exports.extract(key);
  if (!exported) return kBadArgument;
  --machine.counts["open exports"];
  flock in_use = byte_of_key(exported.mapped().number, F_WRLCK);
  fcntl(exported.mapped().fd, F_OFD_GETLK, &in_use);
  machine.counts["keys closed while imported"] += in_use.l_type != F_UNLCK;
  return close(exported.mapped().fd);
}

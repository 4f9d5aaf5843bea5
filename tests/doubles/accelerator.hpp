#pragma once

// The machine behind the doubles of libcuda and libascendcl. Its device addresses fault when the
// CPU touches them, and its streams run late, so a missed copy or wait gives a crash or wrong
// bytes.

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

constexpr int kDevices = 2;
constexpr size_t kMaxAllocation = size_t{16} << 30;
// Work runs when it is waited for, or when it is asked about after this long.
constexpr auto kDelay = std::chrono::milliseconds(1);

// How many of the `kDevices` the process sees.
int device_count() {
  const char* chosen = std::getenv("DOUBLE_DEVICES");
  return chosen != nullptr ? std::min(std::atoi(chosen), kDevices) : kDevices;
}

// For what would be undefined on hardware.
[[noreturn]] void fail(const char* what) {
  std::fprintf(stderr, "the double: %s\n", what);
  std::abort();
}

// What an IPC handle holds.
struct Name {
  int64_t pid;
  int fd;
  int device;
  uint64_t inode;
  uint64_t nbytes;
};

// Physical memory of the virtual memory calls.
struct Physical {
  ~Physical() { close(fd); }

  int fd;
  size_t nbytes;
  int device;
  unsigned handle_types;
};

struct Allocation {
  struct Chunk {
    std::shared_ptr<Physical> physical;
    uint64_t id;
    bool accessible = false;
  };

  // Without a descriptor it is a reserved range, into which chunks can be mapped.
  Allocation(int fd, size_t nbytes, int device) : fd(fd), nbytes(nbytes), device(device) {
    void* reserved = mmap(nullptr, nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    address = reinterpret_cast<uintptr_t>(reserved);
    bytes = static_cast<char*>(
        fd >= 0 ? mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                : mmap(nullptr, nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    madvise(bytes, nbytes, MADV_DONTFORK);
  }
  ~Allocation() {
    munmap(reinterpret_cast<void*>(address), nbytes);
    munmap(bytes, nbytes);
    close(fd);
  }

  uint64_t inode() const {
    struct stat status;
    return fstat(fd, &status) == 0 ? status.st_ino : 0;
  }

  bool is_reserved() const { return fd < 0; }

  const std::pair<const uintptr_t, Chunk>* chunk_at(uintptr_t at) const {
    auto after = chunks.upper_bound(at);
    if (after == chunks.begin()) return nullptr;
    return at - (--after)->first < after->second.physical->nbytes ? &*after : nullptr;
  }

  // The start and size of the whole allocation, or of one chunk of a reserved range.
  std::pair<uintptr_t, size_t> block_at(uintptr_t at) const {
    auto* chunk = chunk_at(at);
    return chunk ? std::pair(chunk->first, chunk->second.physical->nbytes)
                 : std::pair(address, nbytes);
  }

  bool is_accessible(uintptr_t at, uintptr_t end) const {
    while (is_reserved() && at < end) {
      auto* chunk = chunk_at(at);
      if (chunk == nullptr || !chunk->second.accessible) return false;
      at = chunk->first + chunk->second.physical->nbytes;
    }
    return true;
  }

  int fd;
  size_t nbytes;
  int device;
  uintptr_t address;
  char* bytes;
  bool exportable = true;
  int imported_from = -1;  // The device that it really is on.
  std::map<uintptr_t, Chunk> chunks;
};

struct Stream {
  struct Work {
    Clock::time_point due;
    std::function<void()> run;
  };

  int device = 0;
  bool held = false;
  bool capturing = false;
  uint64_t finished = 0;
  std::deque<Work> queue;
};

struct Event {
  int device;
  Stream* stream = nullptr;
  uint64_t place = 0;
};

struct Machine {
  std::mutex mutex;
  std::condition_variable released;
  pid_t started_by = 0;
  bool copies_stalled = false;
  std::map<uintptr_t, std::shared_ptr<Allocation>> allocations;
  std::map<uintptr_t, size_t> pinned;
  Stream defaults[kDevices] = {{.device = 0}, {.device = 1}};
  std::set<Stream*> streams;
  std::set<Event*> events;
  std::map<std::string, long> counts;
  std::map<std::string, std::pair<int, long>> faults;  // A result, and the calls to let pass first.
};

// Never destroyed, since other threads may call in during exit.
Machine& machine = *new Machine;

// Counts the call, and returns the result that a test has planted for it, or 0.
int enter(const char* call) {
  ++machine.counts[call];
  auto fault = machine.faults.find(call);
  return fault != machine.faults.end() && fault->second.second-- <= 0 ? fault->second.first : 0;
}

std::string thread_name() {
  char name[16] = {};
  pthread_getname_np(pthread_self(), name, sizeof name);
  return name;
}

// Notes which thread has made a call that waits for the device, or that maps or pins pages.
void note_slow_call() { ++machine.counts["slow calls on " + thread_name()]; }

std::shared_ptr<Allocation> allocation_at(uintptr_t address, size_t nbytes = 1) {
  auto after = machine.allocations.upper_bound(address);
  if (after == machine.allocations.begin()) return nullptr;
  auto found = std::prev(after)->second;
  uintptr_t offset = address - found->address;
  bool inside = offset < found->nbytes && nbytes <= found->nbytes - offset;
  return inside && found->is_accessible(address, address + nbytes) ? found : nullptr;
}

bool is_pinned(const void* memory, size_t nbytes) {
  auto address = reinterpret_cast<uintptr_t>(memory);
  auto after = machine.pinned.upper_bound(address);
  if (after == machine.pinned.begin()) return false;
  return address + nbytes <= std::prev(after)->first + std::prev(after)->second;
}

std::shared_ptr<Allocation> adopt(int fd, size_t nbytes, int device) {
  auto made = std::make_shared<Allocation>(fd, nbytes, device);
  return machine.allocations[made->address] = made;
}

// 0 if there is no room.
uintptr_t allocate(size_t nbytes, int device) {
  note_slow_call();
  int fd = nbytes <= kMaxAllocation ? memfd_create("double", MFD_CLOEXEC) : -1;
  if (fd < 0 || ftruncate(fd, nbytes) != 0) return 0;
  return adopt(fd, nbytes, device)->address;
}

void* allocate_pinned(size_t nbytes) {
  note_slow_call();
  void* memory = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  machine.pinned[reinterpret_cast<uintptr_t>(memory)] = nbytes;
  machine.counts["pinned bytes"] += nbytes;
  return memory;
}

void pin(void* memory, size_t nbytes) {
  note_slow_call();
  machine.pinned[reinterpret_cast<uintptr_t>(memory)] = nbytes;
  machine.counts["registered bytes"] += nbytes;
}

bool unpin(void* memory) {
  auto found = machine.pinned.extract(reinterpret_cast<uintptr_t>(memory));
  if (found) machine.counts["registered bytes"] -= found.mapped();
  return !found.empty();
}

Name name_of(const Allocation& allocation, int fd) {
  return {getpid(), fd, allocation.device, allocation.inode(), allocation.nbytes};
}

// Null if the exporter is this process, or is gone.
std::shared_ptr<Allocation> import(const Name& name, int device) {
  note_slow_call();
  if (name.pid == getpid()) return nullptr;
  std::string path = "/proc/" + std::to_string(name.pid) + "/fd/" + std::to_string(name.fd);
  struct stat status;
  if (stat(path.c_str(), &status) != 0 || status.st_ino != name.inode) return nullptr;
  int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0) return nullptr;
  auto opened = adopt(fd, name.nbytes, device);
  opened->imported_from = name.device;
  ++machine.counts["open imports"];
  return opened;
}

void run_due(Stream& stream, Clock::time_point time) {
  for (; !stream.held && !stream.queue.empty() && stream.queue.front().due <= time;
       stream.queue.pop_front(), ++stream.finished) {
    stream.queue.front().run();
  }
}

void drain(Lock& lock, Stream& stream) {
  note_slow_call();
  machine.counts["stalled copies"] += machine.copies_stalled;
  machine.released.wait(lock, [&] { return !stream.held && !machine.copies_stalled; });
  run_due(stream, Clock::time_point::max());
}

void enqueue(Stream& stream, std::function<void()> run) {
  stream.queue.push_back({Clock::now() + kDelay, std::move(run)});
}

// Null unless it is a stream of that device.
Stream* stream_of(void* handle, int device) {
  if (reinterpret_cast<uintptr_t>(handle) <= 2) return &machine.defaults[device];
  auto* stream = static_cast<Stream*>(handle);
  return machine.streams.contains(stream) && stream->device == device ? stream : nullptr;
}

Stream* make_stream(int device) { return *machine.streams.insert(new Stream{device}).first; }

Event* make_event(int device) {
  ++machine.counts["live events"];
  return *machine.events.insert(new Event{device}).first;
}

bool destroy_event(Event* event) {
  if (machine.events.erase(event) == 0) return false;
  --machine.counts["live events"];
  delete event;
  return true;
}

void record(Event& event, Stream& stream) {
  event.stream = &stream;
  event.place = stream.finished + stream.queue.size();
}

bool has_happened(const Event& event) {
  if (event.stream == nullptr) return true;
  run_due(*event.stream, Clock::now());
  return event.stream->finished >= event.place;
}

// Begins a call that waits for every kernel on the device, and notes which thread has made it.
void wait_for_kernels(Lock& lock, int device) {
  note_slow_call();
  ++machine.counts["blocking calls on " + thread_name()];
  machine.released.wait(lock, [device] {
    auto busy = [device](const Stream* stream) { return stream->device == device && stream->held; };
    return !busy(&machine.defaults[device]) && std::ranges::none_of(machine.streams, busy);
  });
}

bool release(uintptr_t address, bool imported) {
  auto found = machine.allocations.find(address);
  if (found == machine.allocations.end() || (found->second->imported_from >= 0) != imported) {
    return false;
  }
  if (imported && found->second.use_count() > 1)
    fail("an import was closed while a copy from it was queued");
  for (Stream& stream : machine.defaults) run_due(stream, Clock::time_point::max());
  machine.counts["open imports"] -= imported;
  machine.allocations.erase(found);
  return true;
}

// One side of a copy of `rows` runs.
struct End {
  static End host(const void* memory, size_t pitch = 0) {
    return {nullptr, const_cast<char*>(static_cast<const char*>(memory)), pitch};
  }
  // Has no bytes unless the whole range lies in one allocation.
  static End device(uintptr_t address, size_t reach, size_t pitch = 0) {
    auto found = allocation_at(address, reach);
    return {found, found ? found->bytes + (address - found->address) : nullptr, pitch};
  }

  std::shared_ptr<Allocation> allocation;
  char* bytes;
  size_t pitch;
};

void copy_now(const End& to, const End& from, size_t width, size_t rows = 1) {
  for (size_t i = 0; i < rows; ++i) {
    std::memmove(to.bytes + i * to.pitch, from.bytes + i * from.pitch, width);
  }
  const char* way = !to.allocation    ? "bytes to host"
                    : from.allocation ? "bytes across"
                                      : "bytes to device";
  machine.counts[way] += width * rows;
}

}  // namespace

// The tests' controls.

EXPORT long double_count(const char* what) {
  Lock lock(machine.mutex);
  return machine.counts[what];
}

// A result of 0 takes the fault away.
EXPORT void double_fail(const char* call, int result, long after) {
  Lock lock(machine.mutex);
  machine.faults[call] = {result, after};
}

// Keeps a stream's work from running, as a long kernel does.
EXPORT void double_hold(void* stream, int device, int held) {
  Lock lock(machine.mutex);
  stream_of(stream, device)->held = held;
  machine.released.notify_all();
}

// Keeps every wait for a stream from ending, as a copy engine with a long queue does.
EXPORT void double_stall_copies(int stalled) {
  Lock lock(machine.mutex);
  machine.copies_stalled = stalled;
  machine.released.notify_all();
}

EXPORT void double_forbid_export(uintptr_t address) {
  Lock lock(machine.mutex);
  allocation_at(address)->exportable = false;
}

// For doubles of other libraries that reach device memory. Null if the range is not all there.
EXPORT char* double_bytes_at(uintptr_t address, size_t nbytes) {
  Lock lock(machine.mutex);
  return End::device(address, nbytes).bytes;
}

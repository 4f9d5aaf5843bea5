#include "device/copies.hpp"

#include <cstring>
#include <map>

#include "base/status.hpp"
#include "base/unique_fd.hpp"

namespace ferry {
namespace {

constexpr uint64_t kTableBytes = 256 * KiB;
// The device works on one batch while the host lists the next.
constexpr size_t kMaxBatchEntries = 1024;
constexpr size_t kMinKernelRuns = 4;
// About twice the thread blocks that the largest GPUs run at once.
constexpr uint32_t kMaxThreadBlocks = 2048;
constexpr uint32_t kUnitsPerThreadBlock = 4 * Driver::kThreadsPerBlock;
// The entries of a launch get equally many thread blocks, so a larger one is launched alone.
constexpr uint32_t kMaxGroupedUnits = 16 * kUnitsPerThreadBlock;

// The pool never holds more queues than threads have used at once.
struct IdleQueues {
  std::mutex mutex;
  std::multimap<Device, DeviceCopies::Queue> by_device;
};

}  // namespace

DeviceCopies::~DeviceCopies() {
  attempt([this] { wait(); });
  attempt([this] { give_back_queue(); });
}

void DeviceCopies::add(Device device, const Driver::Copy& copy) {
  move_to(device);
  if (copy.count > 1 && (*driver_)->takes_as_matrix(copy)) {
    running_ = true;
    return (*driver_)->start_matrix(copy, queue_.stream);
  }
  if (copy.path != path_) flush_runs();
  path_ = copy.path;
  for (uint64_t i = 0; i < copy.count; ++i) {
    runs_.push_back(copy.run(i));
    if (runs_.size() == kMaxBatchEntries) flush_runs();
  }
}

bool DeviceCopies::can_launch_on(Device device) {
  if (kernels_ == Kernels::kAvoid) return false;
  move_to(device);
  if (!can_launch_) {
    bool loaded = kernels_loaded(device);
    if (loaded && queue_.table == nullptr)
      attempt([this] { queue_.table = (*driver_)->allocate_pinned(kTableBytes); });
    can_launch_ = loaded && queue_.table != nullptr;
  }
  return *can_launch_;
}

void DeviceCopies::add_strided(Device device, Cursor& to, Cursor& from, uint64_t nbytes) {
  if (!can_launch_on(device)) throw Error(Code::kUnavailable, "the copy kernels are not loaded");
  while (nbytes > 0) {
    kernels::Strided copy = take_strided(to, from, nbytes);
    nbytes -= uint64_t{copy.count} * copy.unit_bytes;
    add_entry(Driver::Kernel::kStrided, strided_, copy);
  }
}

void DeviceCopies::add_cast(Device device, Cursor& to, Cursor& from, uint64_t count,
                            const Cast& cast) {
  if (!can_launch_on(device)) throw Error(Code::kUnavailable, "the copy kernels are not loaded");
  while (count > 0) {
    kernels::Converted entry = take_converted(to, from, count, cast);
    count -= entry.count;
    add_entry(Driver::Kernel::kCast, casts_, entry);
  }
}

template <class Entry>
void DeviceCopies::add_entry(Driver::Kernel kernel, std::vector<Entry>& entries,
                             const Entry& entry) {
  bool alone = entry.count > kMaxGroupedUnits;
  if (alone) flush_entries(kernel, entries);
  entries.push_back(entry);
  if (alone || entries.size() == kMaxBatchEntries) flush_entries(kernel, entries);
}

void DeviceCopies::flush() {
  flush_runs();
  flush_entries(Driver::Kernel::kStrided, strided_);
  flush_entries(Driver::Kernel::kCast, casts_);
}

void DeviceCopies::finish() {
  flush();
  wait();
}

void DeviceCopies::flush_runs() {
  if (runs_.empty()) return;
  std::span<Driver::Run> for_driver = runs_;
  if (path_ == Driver::Path{Driver::Way::kWithin}) {
    std::span<Driver::Run> small = std::ranges::partition(
        runs_, [](const Driver::Run& run) { return run.nbytes > kMaxKernelRunBytes; });
    if (small.size() >= kMinKernelRuns && can_launch_on(device_)) {
      launch<Driver::Run>(Driver::Kernel::kRuns, small, 1);
      for_driver = for_driver.first(runs_.size() - small.size());
    }
  }
  running_ = true;
  if (!for_driver.empty()) (*driver_)->start_runs(path_, for_driver, queue_.stream);
  runs_.clear();
}

template <class Entry>
void DeviceCopies::flush_entries(Driver::Kernel kernel, std::vector<Entry>& entries) {
  static_assert(kMaxBatchEntries * sizeof(Entry) <= kTableBytes);
  static_assert(sizeof(Entry) <= Driver::kThreadsPerBlock * sizeof(kernels::U64));
  if (entries.empty()) return;
  uint32_t units = std::ranges::max(entries, {}, &Entry::count).count;
  uint32_t blocks =
      std::min<uint32_t>((units - 1) / kUnitsPerThreadBlock + 1, kMaxThreadBlocks / entries.size());
  launch<Entry>(kernel, entries, blocks);
  entries.clear();
}

template <class Entry>
void DeviceCopies::launch(Driver::Kernel kernel, std::span<const Entry> entries,
                          uint32_t blocks_per_entry) {
  if (table_used_ + entries.size_bytes() > kTableBytes) wait();
  std::byte* table = queue_.table + table_used_;
  std::memcpy(table, entries.data(), entries.size_bytes());
  table_used_ += entries.size_bytes();
  running_ = true;
  (*driver_)->launch({kernel, table, static_cast<uint32_t>(entries.size()), blocks_per_entry},
                     queue_.stream);
}

void DeviceCopies::wait() {
  if (std::exchange(running_, false)) (*driver_)->wait_for(queue_.stream);
  table_used_ = 0;
}

void DeviceCopies::move_to(Device device) {
  if (queue_.stream != nullptr && device == device_) return;
  finish();
  give_back_queue();
  can_launch_.reset();
  driver_.emplace(device_ = device);
  IdleQueues& idle = per_process<IdleQueues>();
  std::unique_lock lock(idle.mutex);
  auto found = idle.by_device.extract(device);
  lock.unlock();
  queue_ = found ? found.mapped() : Queue{(*driver_)->make_stream()};
}

void DeviceCopies::give_back_queue() {
  if (queue_.stream == nullptr) return;
  IdleQueues& idle = per_process<IdleQueues>();
  std::lock_guard lock(idle.mutex);
  idle.by_device.emplace(device_, std::exchange(queue_, {}));
}

}  // namespace ferry

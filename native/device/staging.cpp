#include "device/staging.hpp"

#include <map>

#include "base/status.hpp"
#include "base/unique_fd.hpp"
#include "device/driver.hpp"
#include "memory/mapping.hpp"

namespace ferry {
namespace {

constexpr uint64_t kPage = 4 * KiB;

struct Pools {
  struct Pool {
    std::vector<std::byte*> idle;
    size_t made = 0;
  };

  std::mutex mutex;
  std::map<Device::Kind, Pool> by_kind;
  std::multimap<Device, std::byte*> idle_on_devices;
};

std::byte* page_aligned(std::byte* memory) {
  return reinterpret_cast<std::byte*>(round_up(reinterpret_cast<uintptr_t>(memory), kPage));
}

// Null if no pinned buffer is available.
std::byte* take_pinned(Device device) {
  Pools& pools = per_process<Pools>();
  std::unique_lock lock(pools.mutex);
  Pools::Pool& pool = pools.by_kind[device.kind];
  // With capacity for every buffer, giving one back cannot throw.
  pool.idle.reserve(Staging::kMaxPinned);
  if (!pool.idle.empty()) {
    std::byte* memory = pool.idle.back();
    pool.idle.pop_back();
    return memory;
  }
  if (pool.made == Staging::kMaxPinned) return nullptr;
  // A failure counts too: the limit on locked memory will not have gone by the next chunk.
  ++pool.made;
  lock.unlock();
  std::byte* memory = nullptr;
  attempt(
      [&] { memory = page_aligned(OnDevice(device)->allocate_pinned(Staging::kBytes + kPage)); });
  return memory;
}

}  // namespace

Staging::Staging(Device device) : kind_(device.kind), data_(take_pinned(device)) {
  if (data_ != nullptr) return;
  unpinned_ = std::make_unique_for_overwrite<std::byte[]>(kBytes + kPage);
  data_ = page_aligned(unpinned_.get());
}

Staging::~Staging() {
  if (unpinned_) return;
  Pools& pools = per_process<Pools>();
  std::lock_guard lock(pools.mutex);
  pools.by_kind[kind_].idle.push_back(data_);
}

DeviceStaging::DeviceStaging(Device device) : device_(device) {
  Pools& pools = per_process<Pools>();
  std::unique_lock lock(pools.mutex);
  auto idle = pools.idle_on_devices.extract(device);
  lock.unlock();
  data_ = idle ? idle.mapped() : OnDevice(device)->allocate(kBytes);
}

DeviceStaging::~DeviceStaging() {
  Pools& pools = per_process<Pools>();
  std::lock_guard lock(pools.mutex);
  attempt([&] { pools.idle_on_devices.emplace(device_, data_); });
}

}  // namespace ferry

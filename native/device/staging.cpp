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
    std::byte* take_idle() {
      if (idle.empty()) return nullptr;
      std::byte* memory = idle.back();
      idle.pop_back();
      return memory;
    }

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
  if (std::byte* memory = pool.take_idle()) return memory;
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

std::unique_ptr<Staging> Staging::if_idle(Device device) {
  Pools& pools = per_process<Pools>();
  std::lock_guard lock(pools.mutex);
  std::byte* memory = pools.by_kind[device.kind].take_idle();
  return std::unique_ptr<Staging>(memory ? new Staging(device.kind, memory) : nullptr);
}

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

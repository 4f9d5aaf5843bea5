#include "copy/device_ipc/mappings.hpp"

#include <map>

#include "device/blocking_calls.hpp"
#include "device/driver.hpp"

namespace ferry {
namespace {

// On an idle device, closing takes far less than this.
constexpr Duration kClosingTime = std::chrono::milliseconds(250);

// No driver is called under the lock.
class Mappings {
 public:
  const DeviceMapping& acquire(const std::string& key, const std::function<DeviceMapping()>& open) {
    std::unique_lock lock(mutex_);
    for (auto found = entries_.find(key); found != entries_.end(); found = entries_.find(key)) {
      Entry& entry = found->second;
      if (entry.closing_since) {
        Instant deadline = *entry.closing_since + kClosingTime;
        if (now() >= deadline)
          throw Error(Code::kPathRefused, "its last mapping is being closed, behind a kernel");
        changed_.wait_until(lock, deadline);
      } else if (!entry.mapping) {
        changed_.wait(lock);
      } else {
        ++entry.users;
        return *entry.mapping;
      }
    }
    Entry& entry = entries_[key];
    lock.unlock();
    DeviceMapping opened;
    Status status = attempt([&] { opened = open(); });
    lock.lock();
    changed_.notify_all();
    if (status.ok()) return entry.mapping.emplace(std::move(opened));
    entries_.erase(key);
    throw Error(std::move(status));
  }

  void release(const std::string& key) {
    std::unique_lock lock(mutex_);
    Entry& entry = entries_.at(key);
    if (--entry.users > 0) return;
    Device device = entry.mapping->device;
    lock.unlock();
    if (Driver::of(device.kind).importers_close_first()) return close_if_unused(key);
    start_blocking_call(device, [this, key] { close_if_unused(key); });
  }

 private:
  struct Entry {
    std::optional<DeviceMapping> mapping;  // Empty while it is being opened.
    size_t users = 1;
    std::optional<Instant> closing_since;
  };

  void close_if_unused(const std::string& key) {
    std::unique_lock lock(mutex_);
    auto found = entries_.find(key);
    if (found == entries_.end() || found->second.users > 0 || found->second.closing_since) return;
    found->second.closing_since = now();
    lock.unlock();
    attempt(found->second.mapping->close);
    lock.lock();
    entries_.erase(found);
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, Entry> entries_;
};

}  // namespace

std::shared_ptr<const DeviceMapping> share_mapping(const std::string& key,
                                                   const std::function<DeviceMapping()>& open) {
  Mappings& mappings = per_process<Mappings>();
  auto release = [&mappings, key](const DeviceMapping*) {
    attempt([&] { mappings.release(key); });
  };
  return {&mappings.acquire(key, open), std::move(release)};
}

}  // namespace ferry

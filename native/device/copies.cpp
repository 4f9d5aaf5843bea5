#include "device/copies.hpp"

#include <map>

#include "base/status.hpp"
#include "base/unique_fd.hpp"

namespace ferry {
namespace {

// The pool never holds more streams than threads have used at once.
struct IdleStreams {
  std::mutex mutex;
  std::multimap<Device, Driver::Stream> by_device;
};

}  // namespace

DeviceCopies::~DeviceCopies() {
  attempt([this] { finish(); });
  attempt([this] { give_back_stream(); });
}

void DeviceCopies::start(Device device, const Driver::Copy& copy) {
  if (stream_ == nullptr || device != device_) move_to(device);
  running_ = true;
  (*driver_)->start(copy, stream_);
}

void DeviceCopies::finish() {
  if (std::exchange(running_, false)) (*driver_)->wait_for(stream_);
}

void DeviceCopies::move_to(Device device) {
  finish();
  give_back_stream();
  driver_.emplace(device_ = device);
  IdleStreams& idle = per_process<IdleStreams>();
  std::unique_lock lock(idle.mutex);
  auto found = idle.by_device.extract(device);
  lock.unlock();
  stream_ = found ? found.mapped() : (*driver_)->make_stream();
}

void DeviceCopies::give_back_stream() {
  if (stream_ == nullptr) return;
  IdleStreams& idle = per_process<IdleStreams>();
  std::lock_guard lock(idle.mutex);
  idle.by_device.emplace(device_, std::exchange(stream_, nullptr));
}

}  // namespace ferry

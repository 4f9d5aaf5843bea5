#pragma once

#include <memory>

#include "memory/layout.hpp"

namespace ferry {

// A page-aligned host buffer through which device memory passes. It is pinned and from a bounded
// pool. Past that bound it is ordinary memory, so that stalled transfers cannot block others.
class Staging {
 public:
  static constexpr uint64_t kBytes = 2 * MiB;
  static constexpr size_t kMaxPinned = 32;

  // Null unless the pool has an idle buffer. Unlike the constructor, it never calls the driver.
  static std::unique_ptr<Staging> if_idle(Device device);

  explicit Staging(Device device);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  std::byte* data() const { return data_; }
  bool pinned_for(Device device) const { return !unpinned_ && device.kind == kind_; }

 private:
  explicit Staging(Device::Kind kind, std::byte* pinned) : kind_(kind), data_(pinned) {}

  Device::Kind kind_;
  std::byte* data_ = nullptr;
  std::unique_ptr<std::byte[]> unpinned_;
};

// A buffer on a device, from a pool that never shrinks, because freeing device memory waits for
// all the work on the device.
class DeviceStaging {
 public:
  static constexpr uint64_t kBytes = 32 * MiB;

  explicit DeviceStaging(Device device);
  DeviceStaging(const DeviceStaging&) = delete;
  DeviceStaging& operator=(const DeviceStaging&) = delete;
  ~DeviceStaging();

  Span span() const { return Span::contiguous(data_, kBytes, device_); }

 private:
  Device device_;
  std::byte* data_ = nullptr;
};

}  // namespace ferry

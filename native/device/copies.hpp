#pragma once

#include "device/driver.hpp"

namespace ferry {

// Device copies that run, in no order, behind the thread that started them. It waits for them when
// it ends, so the memory on both sides must outlive it.
class DeviceCopies {
 public:
  DeviceCopies() = default;
  ~DeviceCopies();

  void start(Device device, const Driver::Copy& copy);
  // Returns when the copied bytes are visible to the host and to every stream.
  void finish();

 private:
  void move_to(Device device);
  void give_back_stream();

  Device device_;
  std::optional<OnDevice> driver_;
  Driver::Stream stream_ = nullptr;
  bool running_ = false;
};

}  // namespace ferry

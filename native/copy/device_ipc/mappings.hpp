#pragma once

#include <functional>
#include <memory>
#include <string>

#include "memory/layout.hpp"

namespace ferry {

// A peer's device memory, while it is open in this process.
struct DeviceMapping {
  Device device;
  uint64_t address;
  std::function<void()> close;
};

// The mapping with this key, which `open` makes unless the process has it. After its last user it
// is closed, in the background if closing is a blocking call. Throws kPathRefused while such a
// close is under way, since the same memory cannot be opened beside it.
std::shared_ptr<const DeviceMapping> share_mapping(const std::string& key,
                                                   const std::function<DeviceMapping()>& open);

}  // namespace ferry

#pragma once

#include <functional>
#include <memory>

#include "base/gate.hpp"
#include "memory/layout.hpp"

namespace ferry {

// Freeing, unmapping, unpinning and loading code wait for every kernel on the device, and a kernel
// may never end. Such calls take turns on a thread of that device's own, which holds no lock and
// no pin. The operation ends with what `call` throws.
std::shared_ptr<Operation> start_blocking_call(Device device, std::function<void()> call);

// Like `start_blocking_call`, but on an idle device the call has run by the time this returns.
std::shared_ptr<Operation> try_blocking_call(Device device, std::function<void()> call);

}  // namespace ferry

#pragma once

#include <functional>
#include <memory>

#include "base/gate.hpp"

namespace ferry {

// A reactor, a timer and whoever holds a connection's lock must not wait for a device, so they
// leave copies and allocations to the staging threads. That work launches no kernel, and so never
// queues behind one. `work` must not throw. It runs here only if no thread can be started.
void run_on_staging_thread(std::function<void()> work);

// Runs `work` on a staging thread, under a pin of `gate` unless that is null. The operation ends
// with what `work` throws, or with kCancelled if the gate was closed.
std::shared_ptr<Operation> start_staging(std::shared_ptr<Gate> gate, std::function<void()> work);

}  // namespace ferry

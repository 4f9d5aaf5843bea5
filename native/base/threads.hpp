#pragma once

#include <functional>
#include <thread>

#include "base/clock.hpp"

namespace ferry {

// How long a thread polls for more work before it sleeps. Waking costs about as much.
inline constexpr Duration kSpin = std::chrono::microseconds(60);

// One turn of a polling loop. It yields, because the thread awaited may be queued on this core.
inline void relax() { std::this_thread::yield(); }

// The cores that this process may run on.
unsigned core_count();

// Starts a thread that takes no signals, so that they reach the interpreter's.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace ferry

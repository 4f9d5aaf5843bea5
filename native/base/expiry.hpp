#pragma once

#include <ctime>

#include "base/clock.hpp"
#include "base/status.hpp"

namespace ferry {

// Unlike `now`, this clock goes on while the host is suspended.
inline Duration uptime() {
  timespec time;
  clock_gettime(CLOCK_BOOTTIME, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// The `uptime` from which a peer's write must store nothing, since its writer may have timed out.
struct Expiry {
  bool passed() const { return at != Duration::max() && uptime() >= at; }
  void check() const {
    if (passed()) throw Error(Code::kCancelled, "the write has expired");
  }

  Duration at = Duration::max();
};

}  // namespace ferry

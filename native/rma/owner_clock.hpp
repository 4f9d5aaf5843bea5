#pragma once

#include <algorithm>

#include "base/clock.hpp"

namespace ferry {

// What a client knows of the clock by which an owner lets the writes of one connection expire. A
// reading is older than its arrival, so the two hosts need not agree on the time.
class OwnerClock {
 public:
  void note_reading(uint64_t nanoseconds) {
    reading_ = Duration(std::min<uint64_t>(nanoseconds, kForever.count()));
    arrived_ = now();
  }

  // The owner's clock shows at least this at `time`.
  uint64_t lower_bound_at(Instant time) const {
    Duration ahead = std::max(time - arrived_, Duration{});
    return (reading_ + ahead - ahead / kDriftDivisor).count();
  }

 private:
  // NTP changes a clock's rate by at most 1 in 2000.
  static constexpr int kDriftDivisor = 1000;

  Duration reading_{};
  Instant arrived_;
};

}  // namespace ferry

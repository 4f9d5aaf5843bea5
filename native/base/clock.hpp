#pragma once

#include <chrono>

namespace ferry {

using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Duration = Clock::duration;

// Stands in for "no limit" and still leaves room for arithmetic.
inline constexpr Duration kForever = std::chrono::hours(24 * 365 * 100);

inline Instant now() { return Clock::now(); }

inline double to_seconds(Duration span) { return std::chrono::duration<double>(span).count(); }

inline Duration from_seconds(double seconds) {
  if (seconds >= to_seconds(kForever)) return kForever;
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

}  // namespace ferry

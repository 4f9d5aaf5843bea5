#pragma once

#include <span>

#include "net/connection.hpp"

namespace ferry {

// While a guard lives, a user's thread does a connection's work in place of its reactor, which
// spares two wake-ups for each round trip.
class ProgressGuard {
 public:
  // `goal` is the operation to poll for, and `nbytes` its size.
  explicit ProgressGuard(Connection& connection, const Gate* goal = nullptr, uint64_t nbytes = 0);
  ProgressGuard(const ProgressGuard& other)
      : ProgressGuard(other.connection_, other.goal_, other.nbytes_) {}
  ProgressGuard& operator=(const ProgressGuard&) = delete;
  ~ProgressGuard();

  // Takes one turn, and says whether any bytes moved.
  bool turn() { return connection_.try_poll(); }
  // Polls until the goals of all the guards are done, for as long as that beats sleeping.
  static void poll(std::span<ProgressGuard> all, Instant deadline);

  // For a message up to this size, polling lasts as long as a slow copy of it would take.
  static constexpr uint64_t kPolledBytes = 4 * MiB;

 private:
  Connection& connection_;
  const Gate* const goal_;
  const uint64_t nbytes_;
};

}  // namespace ferry

#include "net/progress_guard.hpp"

namespace ferry {

// Covers a round trip in a data centre, or waking the peer's thread.
constexpr Duration kPatience = std::chrono::microseconds(200);
constexpr uint64_t kBytesPerMicrosecond = 4 * KiB;

ProgressGuard::ProgressGuard(Connection& connection, const Gate* goal, uint64_t nbytes)
    : connection_(connection), goal_(goal), nbytes_(nbytes) {
  ++connection_.pollers_;
}

// Work that arrived while this thread polled has woken nobody.
ProgressGuard::~ProgressGuard() {
  if (--connection_.pollers_ > 0) return;
  bool has_tasks = connection_.has_tasks();
  if (!has_tasks && !connection_.awaits_peer()) return;
  connection_.parked_ = false;
  if (has_tasks || !connection_.try_rest()) connection_.wake();
}

void ProgressGuard::poll(std::span<ProgressGuard> all, Instant deadline) {
  Duration patience = kPatience;
  for (ProgressGuard& each : all) {
    if (each.nbytes_ <= kPolledBytes)
      patience += std::chrono::microseconds(each.nbytes_ / kBytesPerMicrosecond);
    Connection& connection = each.connection_;
    if (!connection.parked_.exchange(true) && !connection.try_rest()) connection.wake();
  }
  auto done = [](const ProgressGuard& each) { return each.goal_->done(); };
  for (Instant until = now() + patience; !std::ranges::all_of(all, done);) {
    bool worked = false;
    for (ProgressGuard& each : all) worked |= !done(each) && each.turn();
    if (std::ranges::all_of(all, done)) return;
    Instant time = now();
    if (worked) until = time + patience;
    if (time >= std::min(until, deadline)) return;
    if (!worked) relax();
  }
}

}  // namespace ferry

#include "messaging/line.hpp"

#include <cstdio>

namespace ferry {

Status timed_out_after(Duration timeout, const char* cause) {
  char text[160];
  std::snprintf(text, sizeof text, "timed out after %g s: %s", to_seconds(timeout), cause);
  return {Code::kTimeout, text};
}

bool Watch::ping_due(Instant time, uint64_t bytes_received) {
  if (std::exchange(bytes_received_, bytes_received) != bytes_received) {
    asked_.reset();
    last_word_ = time;
  }
  if (time - last_word_ < timeout_ / 4) return false;
  last_word_ = time;
  asked_ = asked_.value_or(time);
  return true;
}

Status Watch::verdict(const Post& post, Stage stage, Instant since, Instant time) const {
  if (stage == Stage::kMoving) since = std::max(since, progress_);
  if (const std::optional<Duration>& timeout = post.terms().timeout) {
    if (time - since <= *timeout) return {};
    if (stage == Stage::kAwaitingMessage) return timed_out_after(*timeout, "no message came");
    return timed_out_after(*timeout, stage == Stage::kAwaitingReceive
                                         ? "the peer did not receive the message"
                                         : "the peer is frozen or unreachable");
  }
  // A stopped process may yet send, so for a receive it is enough that its host answers.
  if (stage == Stage::kAwaitingMessage) since = std::max(since, reachable_);
  if (!asked_ || time - std::max(since, *asked_) <= timeout_) return {};
  return timed_out_after(timeout_, "the peer is frozen or unreachable");
}

}  // namespace ferry

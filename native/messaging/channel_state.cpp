#include "messaging/channel_state.hpp"

namespace ferry {

bool Heartbeat::ping_due(Instant time, uint64_t bytes_received) {
  if (std::exchange(bytes_received_, bytes_received) != bytes_received) {
    asked_.reset();
    last_word_ = time;
  }
  if (time - last_word_ < timeout_ / 4) return false;
  last_word_ = time;
  asked_ = asked_.value_or(time);
  return true;
}

Status Heartbeat::verdict(const MessageOp& op, Stage stage, Instant since, Instant time) const {
  if (stage == Stage::kMoving) since = std::max(since, progress_);
  if (const std::optional<Duration>& timeout = op.params().timeout) {
    return check_timeout(*timeout, time - since,
                         stage == Stage::kAwaitingMessage   ? "no message came"
                         : stage == Stage::kAwaitingReceive ? "the peer did not receive the message"
                                                            : kPeerIsSilent);
  }
  // A stopped process may yet send, so for a receive it is enough that its host answers.
  if (stage == Stage::kAwaitingMessage) since = std::max(since, reachable_);
  return asked_ ? check_timeout(timeout_, time - std::max(since, *asked_), kPeerIsSilent)
                : Status{};
}

}  // namespace ferry

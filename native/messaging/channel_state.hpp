#pragma once

#include "engine/context.hpp"
#include "messaging/stripes.hpp"

namespace ferry {

// What the two halves of a channel have in common. The connection's lock guards it.
struct ChannelState {
  void queue(ChannelFrame frame, std::string_view body = {}) {
    frame.body_bytes = body.size();
    outbox.append(bytes_of(frame)).append(body);
  }

  // Frames that wait for the wire, which may be in the middle of a chunk.
  std::string outbox;
  // The outbox holds a frame that a completed operation relies on.
  bool owes = false;
  // Both are set if the peer is local and the same user, so that either end may pull.
  std::shared_ptr<SharedWords> own_words, peer_words;
  std::shared_ptr<Stripes> stripes;
};

// Tells a peer that has nothing to say from one that is frozen or has vanished.
class Heartbeat {
 public:
  enum class Stage { kAwaitingMessage, kAwaitingReceive, kMoving };

  explicit Heartbeat(Duration timeout) : timeout_(timeout) {}

  // Call it at each tick while anything is pending, and ping the peer if it says so.
  bool ping_due(Instant time, uint64_t bytes_received);
  // All that we have sent has reached the peer's kernel.
  void note_reachable(Instant time) { reachable_ = time; }
  // Bytes of some large message have moved.
  void note_progress(Instant time) { progress_ = time; }

  // Until then, only an operation with a timeout of its own can run out of time.
  bool unanswered(Instant time) const { return asked_ && time - *asked_ > timeout_; }
  // A failure if the operation, at this stage since then, has run out of time.
  Status verdict(const MessageOp& op, Stage stage, Instant since, Instant time) const;

 private:
  const Duration timeout_;
  uint64_t bytes_received_ = 0;
  Instant last_word_ = now();     // Theirs, or our last ping.
  std::optional<Instant> asked_;  // The first ping that has had no answer.
  Instant reachable_;
  Instant progress_;
};

}  // namespace ferry

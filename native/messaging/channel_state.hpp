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
  // The shared words are set if the peer is local and the same user, so that either end may pull.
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

  // While this is false, only an operation with its own timeout can time out.
  bool unanswered(Instant time) const { return asked_ && time - *asked_ > timeout_; }
  // Fails if `op`, which has been at `stage` since `since`, has timed out.
  Status verdict(const MessageOp& op, Stage stage, Instant since, Instant time) const;

 private:
  const Duration timeout_;
  uint64_t bytes_received_ = 0;
  Instant last_word_ = now();     // When the peer last sent, or we last pinged.
  std::optional<Instant> asked_;  // The first ping that has had no answer.
  Instant reachable_;
  Instant progress_;
};

}  // namespace ferry

#pragma once

#include <deque>
#include <unordered_map>

#include "messaging/channel_state.hpp"

namespace ferry {

// The sending half of a channel. The connection's lock guards it.
class Outbound {
 public:
  // The next part of a message that the peer is fetching through the stream.
  struct Chunk {
    std::shared_ptr<Send> send;
    ChannelFrame frame;
    Extent extent;
  };

  Outbound(Connection& connection, Workers& workers, ChannelState& state)
      : connection_(connection), workers_(workers), state_(state) {}

  void add(std::shared_ptr<Send> send) { waiting_.push_back(std::move(send)); }
  // Puts the waiting sends in the outbox, in order, as far as their streams and the windows allow.
  void announce();
  bool has_waiting() const { return !waiting_.empty(); }
  // With a `copy`, the offer stands until the peer says that it is done with it.
  void withdraw(uint64_t id, std::shared_ptr<Send> copy);
  // Handles a frame that comes from the receiver of a message.
  void hear(const ChannelFrame& frame);

  // The messages take turns, so that a large one holds up no other.
  std::optional<Chunk> next_chunk();

  void expire(const Heartbeat& heartbeat, Instant time);
  void tidy();
  void fail_all(const Status& why);

 private:
  struct Offer {
    std::shared_ptr<Send> send;
    uint64_t charge;
    Instant since;
    bool matched = false;
    uint64_t fetch = 0;
    uint64_t streamed = 0;
  };

  bool is_prepared(Send& send);
  bool try_eager(Send& send);
  bool try_offer(const std::shared_ptr<Send>& send);
  std::shared_ptr<Send> retire(uint64_t id);

  Connection& connection_;
  Workers& workers_;
  ChannelState& state_;
  std::deque<std::shared_ptr<Send>> waiting_;
  std::unordered_map<uint64_t, Offer> offers_;
  std::deque<std::pair<uint64_t, uint64_t>> streams_;  // An offer, and the fetch that wants it.
  uint64_t last_offer_ = 0;
  uint64_t eager_room_ = kEagerWindow;
  uint64_t offer_room_ = kOfferWindow;
};

}  // namespace ferry

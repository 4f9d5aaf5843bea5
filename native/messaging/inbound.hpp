#pragma once

#include <deque>
#include <unordered_map>

#include "messaging/channel_state.hpp"

namespace ferry {

// The half of a channel that gets the bytes of offered messages. The connection's lock guards it.
//
// An offer stands until its receive has succeeded, so a receive that fails consumes nothing.
class Inbound {
 public:
  Inbound(Channel& channel, Context& context, ChannelState& state)
      : channel_(channel), context_(context), state_(state) {}

  void add_offer(std::shared_ptr<Message> message, uint64_t body_bytes);
  // `copied`: the sender can still deliver the message, through the stream.
  void withdrawn(uint64_t id, bool copied);

  void fetch(const std::shared_ptr<Message>& message, const std::shared_ptr<Receive>& receive);
  // Fetches the message into our own memory, unless a receive comes first or there is no room.
  void absorb(const std::shared_ptr<Message>& message);
  void free_absorbed(uint64_t nbytes) { absorbed_ -= nbytes; }
  void pause(uint64_t id, const Receive& receive);
  // Tells the sender that we are done with the message.
  void retire(uint64_t id);
  void pull_ended(uint64_t id, uint64_t number, Receive& receive, const Status& outcome);

  // Where a chunk goes: `extent` of the result, or nowhere if that is null.
  std::shared_ptr<Receive> place_chunk(const ChannelFrame& frame, Extent& extent);
  // `missing` bytes at its end never came, because its sender cut it short.
  void chunk_read(const ChannelFrame& frame, uint64_t missing);

  void begin_turn() { pulled_in_turn_ = 0; }
  // Receives complete only here, after the sender is told, since this process may then exit.
  void end_turn() { completed_.clear(); }
  bool has_completed() const { return !completed_.empty(); }
  bool busy() const { return !fetches_.empty(); }
  bool streaming() const { return streaming_; }

  void expire(const Heartbeat& heartbeat, Instant time);
  void tidy();
  void fail_all(const Status& why);

 private:
  struct Offer {
    std::shared_ptr<Message> message;
    uint64_t charge;
  };

  struct Fetch {
    std::shared_ptr<Message> message;
    std::shared_ptr<Receive> receive;
    uint64_t number;
    Instant since;
    bool pulling = false;  // Other threads are writing to the destination, until `pull_ended`.
    uint64_t landed = 0;
    std::shared_ptr<Message> absorbing;
  };

  struct Completed {
    explicit Completed(std::shared_ptr<Receive> held)
        : receive(std::move(held)), pin(receive.get()) {}

    std::shared_ptr<Receive> receive;
    Gate::Pin pin;
  };

  Fetch* find(uint64_t id, uint64_t number);
  void begin(Fetch fetch);
  void pull(Fetch& fetch);
  void pull_to_device(Fetch& fetch, ParallelCopy::Params params, std::shared_ptr<Plan> plan);
  void pull_through_fabric(Fetch& fetch);
  void stripe(Fetch& fetch);
  void stream(Fetch& fetch);
  void complete(Fetch& fetch);

  Channel& channel_;
  Context& context_;
  ChannelState& state_;
  std::unordered_map<uint64_t, Offer> offers_;
  std::unordered_map<uint64_t, Fetch> fetches_;
  std::deque<Completed> completed_;
  uint64_t offer_room_ = kOfferWindow;
  std::atomic<uint64_t> absorbed_{0};  // Any thread may lower it.
  std::string why_not_pulled_;         // As last logged.
  uint64_t last_fetch_ = 0;
  uint64_t withdrawals_ = 0;
  uint64_t pulled_in_turn_ = 0;
  bool streaming_ = false;
};

}  // namespace ferry

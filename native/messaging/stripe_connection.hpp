#pragma once

#include "messaging/stripes.hpp"

namespace ferry {

// One of a channel's further connections. Each end asks for pieces, and the other sends them in
// order.
class StripeConnection final : public Connection {
 public:
  // Without a target, the wire has come through a listener's handshake.
  StripeConnection(Wire wire, Network& network, std::shared_ptr<Stripes> stripes,
                   std::optional<Target> target);

 private:
  void advance(bool signalled) override;
  Wants wants() override { return {.input = true, .output = wire().wants().output}; }
  void on_tidy() override;
  void on_closing(const Status& why) override;
  void on_closed(const Status&) override { stripes_->forget(*this); }

  Coroutine read_frames();
  Coroutine write_frames();

  const std::shared_ptr<Stripes> stripes_;
  const bool connects_;
  Coroutine greeting_, reader_, writer_;
  std::deque<Stripes::Piece> requested_;  // The pieces that we have asked for.
  Payload arriving_;                      // The first requested piece, once it has begun.
  std::deque<ChannelFrame> wanted_;       // The pieces that the peer has asked for.
  uint64_t bytes_moved_ = 0;
  Instant moved_at_ = now();
};

}  // namespace ferry

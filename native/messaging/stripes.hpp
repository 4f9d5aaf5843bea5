#pragma once

#include <deque>
#include <unordered_map>

#include "messaging/message.hpp"

namespace ferry {

class StripeConnection;

// A channel's further connections, over which its large messages travel in pieces side by side.
// The receiver asks for each piece. Whatever goes wrong here, the channel can still fetch the
// message over its own connection. Any thread may call any method.
class Stripes : public std::enable_shared_from_this<Stripes> {
 public:
  // The fetch of one offered message.
  struct Fetch {
    uint64_t offer;
    uint64_t nbytes;
    std::shared_ptr<Receive> receive;
    // Called once, when no connection writes to the destination any more.
    std::function<void(Status)> on_end;
    uint64_t requested = 0;
    unsigned in_flight = 0;
    Status outcome;
  };

  struct Piece {
    std::shared_ptr<Fetch> fetch;
    Extent extent;
  };

  Stripes(Network& network, std::weak_ptr<Channel> channel, uint64_t bulk_bytes)
      : network_(network), channel_(std::move(channel)), bulk_bytes_(bulk_bytes) {}

  // The end that opened the channel opens the connections, and the other adopts them.
  void set_target(Target target) { target_ = std::move(target); }
  void adopt(Wire wire);

  // `note_offer` is for a message from either end. `publish` lets the peer fetch one of ours.
  void note_offer(uint64_t nbytes);
  void publish(uint64_t offer, const std::shared_ptr<Send>& send);
  // False if the message is too small, or the connections are not there yet.
  bool fetch(Fetch fetch);

  void tidy();
  void close(const Status& why);

  // Called by `StripeConnection`.
  std::shared_ptr<Send> find(uint64_t offer);
  std::optional<Piece> next_piece();
  // `landed` is how many bytes at the start of the piece have been written.
  void end_piece(const Piece& piece, uint64_t landed, Status status);
  void note_progress();
  void log_loss();
  void forget(StripeConnection& connection);

 private:
  void add(std::shared_ptr<StripeConnection> connection);
  std::vector<std::shared_ptr<StripeConnection>> connections();

  Network& network_;
  const std::weak_ptr<Channel> channel_;
  const uint64_t bulk_bytes_;
  std::optional<Target> target_;

  std::mutex mutex_;
  bool closed_ = false;
  std::optional<Instant> last_connect_;
  std::vector<std::shared_ptr<StripeConnection>> connections_;
  std::unordered_map<uint64_t, std::weak_ptr<Send>> offers_;
  std::deque<std::shared_ptr<Fetch>> fetches_;  // Served round-robin.
};

}  // namespace ferry

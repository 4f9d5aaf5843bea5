#pragma once

#include <deque>

#include "engine/context.hpp"
#include "net/progress_guard.hpp"
#include "rma/owner_clock.hpp"
#include "rma/pace.hpp"
#include "rma/remote_op.hpp"

namespace ferry {

// A client's end of one connection. It takes requests from its `Peer`, keeps several in flight, and
// matches the replies to them by their order.
class ClientConnection final : public Connection {
 public:
  ClientConnection(std::unique_ptr<Stream> stream, std::shared_ptr<Peer> peer, Target target,
                   bool bulk, size_t path);

  bool bulk() const { return bulk_; }
  // Makes it the connection for small requests, in place of one that was lost.
  void promote() { bulk_ = false; }
  // The index of its endpoint among the owner's.
  size_t path() const { return path_; }
  // Asks the kernel what it has heard of the owner's host, which answers even for a frozen owner.
  void check_path();
  PathState path_state() const { return path_state_; }
  // Call it under the connection's lock.
  size_t requests_in_flight() const { return in_flight_.size(); }
  const Pace& pace() const { return pace_; }
  // When the connection last made progress, and whether it has waited for the owner since.
  Instant last_progress() const { return last_progress_; }
  bool waiting() const { return waiting_; }

  // Counts a send buffer that drains as progress, since on a slow network that takes long.
  void note_delivery();

  // Sends what it can on the calling thread, and leaves the rest to the reactor.
  void take_turn() { ProgressGuard(*this).turn(); }

  Duration linger() const override { return lingers_ ? kSpin : Duration{}; }

 private:
  void advance(bool signalled) override;
  Wants wants() override;
  bool has_tasks() const override;
  bool awaits_peer() const override { return waiting_ || !established(); }
  void on_closing(const Status& why) override;
  void on_closed(const Status& why) override;

  Coroutine send_requests();
  Coroutine receive_replies();
  bool read_reply(Reply& reply);
  // Queues the request, with nothing in it that would give the region's secret away.
  void queue(const InFlightRequest& sent);
  bool has_write_in_flight() const;
  bool has_room() const;
  void check(const Reply& reply) const;
  void complete(const Reply& reply, Response& response, const Payload& payload);
  void retry_expired();

  const std::shared_ptr<Peer> peer_;
  std::atomic<bool> bulk_;
  const size_t path_;
  // The stream on which it began, whose socket lasts through encryption and upgrades.
  const StreamType& base_ = wire().stream().type();
  const int socket_ = wire().stream().fd();
  Coroutine greeting_, sender_, receiver_;

  std::deque<InFlightRequest> in_flight_;
  size_t sent_ = 0;  // How many of the requests in flight have been written in full.
  uint64_t bytes_in_flight_ = 0;
  uint64_t requests_ = 0;
  OwnerClock owner_clock_;
  // The owner refuses the writes behind an expired one too. They gather here until all are
  // answered.
  std::deque<InFlightRequest> expired_;
  bool writes_expired_ = false;
  const Instant dialled_ = now();
  Pace pace_;
  std::atomic<PathState> path_state_{PathState::kUncertain};
  std::optional<uint64_t> delivered_;  // Bytes delivered at the last check, if more were due.

  std::atomic<bool> lingers_{false};
  std::atomic<bool> waiting_{false};
  std::atomic<Instant> last_progress_{};
};

}  // namespace ferry

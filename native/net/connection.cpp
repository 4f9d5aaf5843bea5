#include "net/connection.hpp"

#include <sys/epoll.h>

namespace ferry {

Connection::Connection(Wire wire, Network& network)
    : network_(network),
      reactor_(network.next_reactor()),
      wire_(std::move(wire)),
      handshake_(*wire_, network),
      fd_(wire_->stream().fd()),
      events_(EPOLLIN) {}

void Connection::establish() {
  peer_memory_ = std::make_shared<PeerMemory>(network_.settings.transports, handshake_.peer());
  fabric_ = wire_->stream().fabric();
  established_ = true;
  count_accept({});
}

void Connection::count_accept(const Status& outcome) {
  const std::string& host = handshake_.peer_host();
  Code code = outcome.code;
  // A peer that only asked a question, or went away by itself, has not been refused.
  if (host.empty() || code == Code::kClosed || code == Code::kCancelled || code == Code::kPeerLost)
    return;
  network_.metrics->series({"accept", wire_->stream().type().info.name, host})
      .record(code, 0, now() - made_);
  if (!outcome.ok())
    log(Level::kWarning, "refused a connection from " + host + ": " + outcome.cause);
}

void Connection::hand_over(std::function<void(Wire)> heir) {
  heir_ = std::move(heir);
  throw Error(Code::kClosed, "the connection has passed to another protocol");
}

bool Connection::pass_segments(std::span<const std::shared_ptr<Segment>> segments) {
  size_t before = passed_.size();
  for (const auto& segment : segments) {
    if (!passed_.contains(segment->id()) && same_host()->send_descriptor(segment->memfd()))
      passed_[segment->id()] = segment;
  }
  return passed_.size() > before;
}

void Connection::receive_segments() {
  if (!established_ || !peer_memory_->trusted()) return;
  while (std::optional<UniqueFd> memfd = same_host()->take_descriptor())
    attempt([&] { peer_memory_->segments().add(*memfd); });
}

uint64_t Connection::bytes_delivered() {
  uint64_t sent = wire_->bytes_sent();
  return sent - std::min(sent, wire_->stream().undelivered());
}

// A polling thread looks for tasks after it has left, so none is missed.
void Connection::notify() {
  if (pollers_ > 0) return;
  parked_ = false;
  wake();
}

void Connection::open() {
  std::unique_lock lock(mutex_);
  if (!wire_) return;
  // Not `notify`, since a polling thread that is about to leave does not look at the wire again.
  wire_->on_device_ready([this, weak = weak_from_this()] {
    if (auto alive = weak.lock()) wake();
  });
  Status added = attempt([&] { reactor_.add(fd_, events_, shared_from_this()); });
  added.ok() ? wake() : close_locked(lock, added);
}

void Connection::close(const Status& why) {
  std::unique_lock lock(mutex_);
  if (wire_) close_locked(lock, why);
}

void Connection::close_if_opening(const Status& why) {
  std::unique_lock lock(mutex_);
  if (wire_ && !established_) close_locked(lock, why);
}

void Connection::close_locked(std::unique_lock<std::mutex>& lock, const Status& why) {
  std::shared_ptr<Pollable> keep = shared_from_this();
  if (!established_) attempt([&] { count_accept(why); });
  attempt([&] { on_closing(why); });
  reactor_.remove(fd_);
  std::optional<Wire> inherited = heir_ ? std::move(wire_) : std::nullopt;
  wire_.reset();
  if (peer_memory_) peer_memory_->clear();
  lock.unlock();
  if (inherited) attempt([&] { std::exchange(heir_, nullptr)(std::move(*inherited)); });
  on_closed(why);
}

void Connection::tidy() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !wire_) return;
  wire_->tidy();
  std::erase_if(passed_, [](const auto& entry) { return entry.second.expired(); });
  if (peer_memory_) peer_memory_->tidy();
  if (Status status = attempt([&] { on_tidy(); }); !status.ok()) close_locked(lock, status);
}

PollResult Connection::poll(bool signalled) {
  std::unique_lock lock(mutex_);
  return poll_locked(lock, signalled);
}

bool Connection::try_poll() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock) return poll_locked(lock, false) == PollResult::kWorked;
  return false;
}

PollResult Connection::poll_locked(std::unique_lock<std::mutex>& lock, bool signalled) {
  if (!wire_) return PollResult::kEnded;
  uint64_t before = wire_->bytes_received() + wire_->bytes_sent();
  Status status = attempt([&] {
    wire_->begin_turn();
    if (signalled) wire_->stream().on_signal();
    advance(signalled);
    if (int fd = wire_->stream().fd(); fd != fd_) {
      reactor_.remove(std::exchange(fd_, fd));
      reactor_.add(fd_, events_ = EPOLLIN, shared_from_this());
    }
  });
  if (!status.ok()) {
    close_locked(lock, status);
    return PollResult::kEnded;
  }
  return wire_->bytes_received() + wire_->bytes_sent() != before ? PollResult::kWorked
                                                                 : PollResult::kIdle;
}

bool Connection::rest() {
  std::unique_lock lock(mutex_);
  return rest_locked(lock);
}

bool Connection::try_rest() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && rest_locked(lock);
}

bool Connection::rest_locked(std::unique_lock<std::mutex>& lock) {
  if (!wire_) return true;
  std::optional<uint32_t> events;
  Status status = attempt([&] {
    Wants wanted = parked_ && pollers_ > 0 ? Wants{} : wants();
    wanted.input &= !wire_->input_awaits_device();
    events = wire_->stream().prepare_to_sleep(wanted);
  });
  if (!status.ok()) {
    close_locked(lock, status);
    return true;
  }
  if (events && *events != events_) reactor_.listen_for(fd_, events_ = *events);
  return events.has_value();
}

}  // namespace ferry

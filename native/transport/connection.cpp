#include "transport/connection.hpp"

#include <sys/epoll.h>

namespace ferry {

Connection::Connection(std::unique_ptr<Stream> stream, Reactor& reactor)
    : reactor_(reactor),
      ring_(dynamic_cast<RingStream*>(stream.get())),
      wire_(std::in_place, std::move(stream)),
      fd_(wire_->stream().fd()),
      events_(EPOLLIN) {}

void Connection::open() {
  std::unique_lock lock(mutex_);
  if (!wire_) return;
  Status added = attempt([&] { reactor_.add(fd_, events_, shared_from_this()); });
  added.ok() ? wake() : close_locked(lock, added);
}

void Connection::close(const Status& why) {
  std::unique_lock lock(mutex_);
  if (wire_) close_locked(lock, why);
}

void Connection::close_locked(std::unique_lock<std::mutex>& lock, const Status& why) {
  std::shared_ptr<Pollable> keep = shared_from_this();
  attempt([&] { on_closing(why); });
  reactor_.remove(fd_);
  wire_.reset();
  lock.unlock();
  on_closed(why);
}

void Connection::tidy() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !wire_) return;
  wire_->tidy();
  if (Status status = attempt([&] { on_tidy(); }); !status.ok()) close_locked(lock, status);
}

Pulse Connection::poll(bool signalled) {
  std::unique_lock lock(mutex_);
  return poll_locked(lock, signalled);
}

std::optional<Pulse> Connection::try_poll() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return std::nullopt;
  return poll_locked(lock, false);
}

Pulse Connection::poll_locked(std::unique_lock<std::mutex>& lock, bool signalled) {
  if (!wire_) return Pulse::kEnded;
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
    return Pulse::kEnded;
  }
  return wire_->bytes_received() + wire_->bytes_sent() != before ? Pulse::kWorked : Pulse::kIdle;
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
  Status status = attempt([&] { events = wire_->stream().prepare_to_sleep(wants()); });
  if (!status.ok()) {
    close_locked(lock, status);
    return true;
  }
  if (events && *events != events_) reactor_.listen_for(fd_, events_ = *events);
  return events.has_value();
}

}  // namespace ferry

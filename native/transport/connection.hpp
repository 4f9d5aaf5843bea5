#pragma once

#include <optional>

#include "transport/reactor.hpp"
#include "transport/ring_stream.hpp"
#include "transport/wire.hpp"

namespace ferry {

// A wire and the protocol that runs on it. Its reactor polls it, and so may any other thread.
class Connection : public Pollable {
 public:
  Connection(std::unique_ptr<Stream> stream, Reactor& reactor);

  // Joins the reactor.
  void open();
  // Once this returns, the protocol takes no further step.
  void close(const Status& why);
  // Has the reactor poll it.
  void wake() { reactor_.post(shared_from_this()); }
  // Called about twice a second.
  void tidy();

  Pulse poll(bool signalled) final;
  bool rest() final;

 protected:
  // These four run under the lock. Throwing closes the connection.
  virtual void advance(bool signalled) = 0;
  // What to be woken for.
  virtual Wants wants() { return wire().wants(); }
  virtual void on_tidy() {}
  // The last chance to use the wire. Must drop all that refers to it.
  virtual void on_closing(const Status& why) = 0;
  // Runs once, outside the lock.
  virtual void on_closed(const Status& why) = 0;

  Wire& wire() { return *wire_; }
  // Null unless the peer is local.
  RingStream* ring() const { return ring_; }
  // Runs `look` under the lock, unless that means waiting or the connection is closed.
  template <class Look>
  void try_look(Look&& look) {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock && wire_) look();
  }
  // Like `poll`, but nothing if another thread is at it.
  std::optional<Pulse> try_poll();
  // Like `rest`, but false if another thread is at it.
  bool try_rest();

 private:
  Pulse poll_locked(std::unique_lock<std::mutex>& lock, bool signalled);
  bool rest_locked(std::unique_lock<std::mutex>& lock);
  void close_locked(std::unique_lock<std::mutex>& lock, const Status& why);

  Reactor& reactor_;
  std::mutex mutex_;
  RingStream* const ring_;
  std::optional<Wire> wire_;
  int fd_;  // As the reactor knows it. A wire that changes its stream changes its descriptor.
  uint32_t events_;
};

}  // namespace ferry

#pragma once

#include "net/fabric.hpp"
#include "net/handshake.hpp"
#include "net/peer_memory.hpp"

namespace ferry {

// A wire and the protocol that runs on it. Its reactor polls it, and so may a user's thread that
// holds a `ProgressGuard`.
class Connection : public Pollable {
 public:
  Connection(Wire wire, Network& network);

  // Registers the connection with its reactor.
  void open();
  // Once this returns, the protocol takes no further step.
  void close(const Status& why);
  // The same, unless the handshake has ended while this call waited for the connection.
  void close_if_opening(const Status& why);
  // Has the connection polled soon: by the reactor, unless a user's thread is polling it.
  void notify();
  // Has the reactor watch for input again.
  void unpark() {
    if (parked_) notify();
  }
  // Called about twice a second.
  void tidy();

  // Whether the handshake has admitted the peer.
  bool established() const { return established_; }
  // Valid once `established()`.
  const std::shared_ptr<PeerMemory>& peer_memory() const { return peer_memory_; }
  // The same, and null unless its stream has one.
  const std::shared_ptr<Fabric>& fabric() const { return fabric_; }

  PollResult poll(bool signalled) final;
  bool rest() final;

  // The methods below need the lock, which is held while the protocol runs.

  // Null unless the peer is local.
  SameHost* same_host() { return wire().stream().same_host(); }
  // Sends the peer the segments that it lacks, and says whether there were any. If passing a
  // segment fails, so does the peer's import.
  bool pass_segments(std::span<const std::shared_ptr<Segment>> segments);
  // Maps the segments that the peer has passed.
  void receive_segments();

 protected:
  // The hooks from `advance` to `on_closing` run under the lock. Throwing closes the connection.
  virtual void advance(bool signalled) = 0;
  // The I/O that the reactor should wake this connection for.
  virtual Wants wants() { return wire().wants(); }
  virtual void on_tidy() {}
  // The last chance to use the wire. The override must drop every reference to the wire.
  virtual void on_closing(const Status& why) = 0;
  // Runs once, outside the lock.
  virtual void on_closed(const Status& why) = 0;
  // `has_tasks` (is there work that no turn has seen?) and `awaits_peer` run without the lock, as
  // the last `ProgressGuard` ends.
  virtual bool has_tasks() const { return false; }
  virtual bool awaits_peer() const { return true; }

  Wire& wire() { return *wire_; }
  Handshake& handshake() { return handshake_; }
  // Call it when the handshake has succeeded.
  void establish();
  // Ends this connection, and gives its wire to another protocol.
  [[noreturn]] void hand_over(std::function<void(Wire)> heir);
  void forget_passed_segments() { passed_.clear(); }
  // How many of the bytes sent have reached the peer's host.
  uint64_t bytes_delivered();
  // Runs `look` under the lock, unless that means waiting or the connection is closed.
  template <class Look>
  void try_look(Look&& look) {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock && wire_) look();
  }

  // While a user's thread polls, or has just done so and left nothing pending, the reactor need not
  // watch for input: waking it would cost more than a small message does.
  std::atomic<bool> parked_{false};
  std::atomic<int> pollers_{0};

 private:
  friend class ProgressGuard;

  void wake() { reactor_.post(shared_from_this()); }
  // Counts the end of a handshake that a peer began, and logs a refusal.
  void count_accept(const Status& outcome);
  // Like `poll` and `rest`, but they do nothing if another thread holds the lock.
  bool try_poll();
  bool try_rest();
  PollResult poll_locked(std::unique_lock<std::mutex>& lock, bool signalled);
  bool rest_locked(std::unique_lock<std::mutex>& lock);
  void close_locked(std::unique_lock<std::mutex>& lock, const Status& why);

  Network& network_;
  Reactor& reactor_;
  std::mutex mutex_;
  std::optional<Wire> wire_;
  const Instant made_ = now();
  Handshake handshake_;
  std::atomic<bool> established_{false};
  std::shared_ptr<PeerMemory> peer_memory_;
  std::shared_ptr<Fabric> fabric_;
  std::unordered_map<uint64_t, std::weak_ptr<Segment>> passed_;
  std::function<void(Wire)> heir_;
  int fd_;  // The descriptor that the reactor watches. It changes with the wire's stream.
  uint32_t events_;
};

}  // namespace ferry

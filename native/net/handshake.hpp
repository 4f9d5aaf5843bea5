#pragma once

#include "base/coroutine.hpp"
#include "net/network.hpp"
#include "net/wire.hpp"

namespace ferry {

// Whom to connect to, and what to say.
struct Target {
  const StreamType* stream;
  Endpoint endpoint;  // A local stream finds `hello.owner` instead.
  Hello hello;
  std::string own_address;
  std::string name;  // For messages.

  // Returns while still connecting. Null if the stream is local and the peer is not on this host.
  std::unique_ptr<Stream> connect() const;
};

// Both ends prove that they know the key, if they have one, by signing all that was said so far.
// The coroutines queue their frames, and leave the flushing to their caller.
class Handshake {
 public:
  Handshake(Wire& wire, const Settings& settings) : wire_(wire), settings_(settings) {}

  // The client's side of the handshake. Throws unless `welcome()` then admits us.
  Coroutine greet(Target target);
  const Welcome& welcome() const { return welcome_; }

  // The server's side. Throws for a peer without the key. Otherwise call `answer` next.
  Coroutine challenge();
  const Hello& hello() const { return hello_; }
  const std::string& peer_address() const { return peer_address_; }
  // The peer's host as the kernel reports it. Empty until `challenge` has begun.
  const std::string& peer_host() const { return peer_host_; }
  // Throws if the peer asked for a stream that it cannot have.
  void answer(Welcome welcome);

  // Valid once `greet` or `challenge` has ended.
  PeerInfo peer() const;

 private:
  template <Plain Frame>
  void say(const Frame& frame);
  template <Plain Frame>
  bool hear(Frame& frame);
  template <class Frame>
  Digest sign(std::string_view role, Frame frame) const;
  Capabilities own_capabilities() const;

  Wire& wire_;
  const Settings& settings_;
  std::string transcript_;
  Hello hello_{};
  Welcome welcome_{};
  Capabilities theirs_;
  std::string peer_address_;
  std::string peer_host_;
};

}  // namespace ferry

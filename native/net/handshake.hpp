#pragma once

#include <functional>

#include "base/coroutine.hpp"
#include "net/network.hpp"
#include "net/session_keys.hpp"
#include "net/wire.hpp"

namespace ferry {

// Whom to connect to, and what to say.
struct Target {
  const StreamType* stream;
  Endpoint endpoint;  // A local stream finds `hello.owner` instead.
  Hello hello;
  std::string own_address;
  std::string name;              // For messages.
  Token secret{};                // That of `hello.credential`.
  std::vector<Endpoint> others;  // Further paths to the same peer.

  // Returns while still connecting. Null if the stream is local and the peer is not on this host.
  std::unique_ptr<Stream> connect() const;
};

// Both ends prove that they know a secret, the key or both, by signing all that was said so far.
// Only then does a connection change to another stream, so neither OpenSSL nor UCX parses a
// stranger's bytes. The coroutines queue their frames, and leave the flushing to their caller.
class Handshake {
 public:
  // Returns the secret of the hello's credential, or zeros if it has none. It may throw a refusal,
  // which the client is told.
  using FindSecret = std::function<Token(const Hello&, bool trusted)>;

  Handshake(Wire& wire, Network& network) : wire_(wire), network_(network) {}

  // The client's side of the handshake. Throws unless `welcome()` then admits us.
  Coroutine greet(Target target);
  const Welcome& welcome() const { return welcome_; }

  // The server's side. Throws unless the peer proves what is demanded of it. Call `answer` next.
  Coroutine challenge(FindSecret find_secret);
  const Hello& hello() const { return hello_; }
  const std::string& peer_address() const { return peer_address_; }
  // The peer's host as the kernel reports it. Empty until `challenge` has begun.
  const std::string& peer_host() const { return peer_host_; }
  // Throws if the peer asked for a stream that it cannot have.
  Coroutine answer(Welcome welcome);

  // Valid once `greet` or `challenge` has ended.
  PeerInfo peer() const;
  // Whether the peer is a local process of the same user.
  bool trusted() const { return terms_ & Challenge::kTrusted; }
  // Whether all its bytes are, which those of an upgraded stream never are.
  bool encrypted() const { return uses_tls() && hello_.upgrade == 0; }
  // Whether the peer may have what no ticket guards: it has proved the key, or it is trusted, or
  // this engine admits anyone.
  bool proved_key() const;
  // Valid once `greet` or `answer` has ended.
  SessionKeys& keys() { return keys_; }

 private:
  template <Plain Frame>
  void say(const Frame& frame);
  template <Plain Frame>
  bool hear(Frame& frame);
  bool uses_tls() const { return terms_ & Challenge::kEncrypted; }
  std::unique_ptr<Stream> start_upgrade(const StreamType& type, Role role, std::string peer_name);
  Hello hello_for(const Target& target) const;
  void check_terms() const;
  void derive_root(const Token& secret);
  template <class Frame>
  Digest sign(std::string_view role, Frame frame) const;
  Error wrong_secret() const;
  Capabilities own_capabilities() const;
  // Starts the encryption, if that was agreed, and makes the session's keys.
  Coroutine secure(Role role);

  Wire& wire_;
  Network& network_;
  std::string transcript_;
  Hello hello_{};
  uint16_t terms_ = 0;
  std::optional<Digest> root_;  // Empty if the ends have nothing to prove.
  Welcome welcome_{};
  Capabilities theirs_;
  SessionKeys keys_;
  std::string peer_address_;
  std::string peer_host_;
};

// The refusal of a hello for transfers that has reached another engine, or a channel's listener.
Error wrong_owner(const Hello& hello);

}  // namespace ferry

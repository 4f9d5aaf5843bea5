#pragma once

#include <optional>

#include "base/routine.hpp"
#include "transport/wire.hpp"
#include "wire/frames.hpp"

namespace ferry {

using Key = std::optional<std::string>;

// Both ends prove that they know the key, if they have one, by signing all that was said so far.
// The routines queue their frames, and leave the flushing to their caller.
class Handshake {
 public:
  Handshake(Wire& wire, const Key& key) : wire_(wire), key_(key) {}

  // The client's side. Throws unless `welcome()` then admits us.
  Routine greet(Hello hello, std::string address);
  const Welcome& welcome() const { return welcome_; }

  // The owner's side. Throws for a peer without the key; `answer` the others.
  Routine challenge();
  const Hello& hello() const { return hello_; }
  const std::string& peer_address() const { return peer_address_; }
  // Throws if the peer asked for UCX and cannot have it.
  void answer(Welcome welcome);

 private:
  template <Plain Frame>
  void say(const Frame& frame);
  template <Plain Frame>
  bool hear(Frame& frame);
  Digest sign(std::string_view role, std::string_view more) const;
  Digest sign(const Proof& proof) const;
  Digest sign(Welcome welcome) const;

  Wire& wire_;
  const Key& key_;
  std::string transcript_;
  Hello hello_{};
  Welcome welcome_{};
  std::string peer_address_;
};

}  // namespace ferry

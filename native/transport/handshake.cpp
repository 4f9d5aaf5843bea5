#include "transport/handshake.hpp"

#include "transport/sockets.hpp"
#include "ucx/ucx_stream.hpp"

namespace ferry {
namespace {

void check_magic(const Preamble& theirs) {
  if (theirs.magic == kMagicNoDescriptors) throw peer_out_of_descriptors();
  if (theirs.magic != kMagic) {
    throw Error(Code::kPeerLost, "what answers at this address is not a tensorferry engine");
  }
}

void check_version(const Preamble& theirs) {
  if (theirs.version != kWireVersion) {
    throw Error(Code::kUnavailable,
                "the peer speaks wire version " + std::to_string(theirs.version) +
                    " and this tensorferry speaks " + std::to_string(kWireVersion));
  }
}

[[noreturn]] void throw_denied(const char* cause) {
  throw Error(Code::kDenied,
              std::string(cause) + ": give both ends the same key= or TENSORFERRY_KEY");
}

}  // namespace

template <Plain Frame>
void Handshake::say(const Frame& frame) {
  transcript_ += bytes_of(frame);
  wire_.queue(bytes_of(frame));
}

template <Plain Frame>
bool Handshake::hear(Frame& frame) {
  if (!wire_.read(frame)) return false;
  transcript_ += bytes_of(frame);
  return true;
}

Digest Handshake::sign(std::string_view role, std::string_view more) const {
  return key_ ? hmac(*key_, std::string(role).append(transcript_).append(more)) : Digest{};
}

Digest Handshake::sign(const Proof& proof) const { return sign("client", bytes_of(proof.address)); }

Digest Handshake::sign(Welcome welcome) const {
  welcome.mac = {};
  return sign("owner", bytes_of(welcome));
}

Routine Handshake::greet(Hello hello, std::string address) {
  hello.nonce = random_token();
  hello.keyed = key_.has_value();
  say(Preamble{});
  say(hello);

  Preamble preamble;
  while (!hear(preamble)) co_await Pause{};
  check_magic(preamble);
  check_version(preamble);
  Challenge challenge;
  while (!hear(challenge)) co_await Pause{};
  if (challenge.keyed && !key_) throw_denied("the owner asks for a key and this engine has none");
  if (!challenge.keyed && key_) throw_denied("this engine has a key and the owner has none");

  Proof proof{};
  address.copy(proof.address.data(), proof.address.size() - 1);
  proof.mac = sign(proof);
  wire_.queue(bytes_of(proof));

  while (!wire_.read(welcome_)) co_await Pause{};
  if (welcome_.code == Code::kDenied) throw_denied("the owner refused the key");
  if (!same_secret(welcome_.mac, sign(welcome_))) throw_denied("the owner does not know the key");
  if (welcome_.code == Code::kUnavailable) {
    throw Error(Code::kUnavailable, welcome_.transports.has(Transport::kUcx)
                                        ? "the peer could not start UCX"
                                        : "not among the peer's transports");
  }
  if (welcome_.code != Code::kOk) {
    if (hello.owner == Token{})
      throw Error(Code::kUnavailable, "the engine there publishes nothing");
    throw Error(Code::kStale,
                "the ticket is stale: its owner is gone, and another engine has its address");
  }
  if (hello.over_ucx) wire_.change_to(std::make_unique<UcxStream>(wire_.stream()));
}

Routine Handshake::challenge() {
  Preamble preamble;
  while (!hear(preamble)) co_await Pause{};
  check_magic(preamble);
  if (preamble.version != kWireVersion) say(Preamble{});
  check_version(preamble);
  while (!hear(hello_)) co_await Pause{};
  say(Preamble{});
  say(Challenge{random_token(), key_.has_value()});

  Proof proof;
  while (!wire_.read(proof)) co_await Pause{};
  if (!same_secret(proof.mac, sign(proof))) {
    // Unsigned, so that a stranger gets nothing to guess the key from.
    Welcome refusal{};
    refusal.code = Code::kDenied;
    wire_.queue(bytes_of(refusal));
    throw_denied("the peer does not know the key");
  }
  proof.address.back() = '\0';
  peer_address_ = printable(proof.address.data());
}

void Handshake::answer(Welcome welcome) {
  // Only now, so that UCX parses nothing from a peer that has not been admitted.
  std::unique_ptr<Stream> fabric;
  if (welcome.code == Code::kOk && hello_.over_ucx) {
    if (welcome.transports.has(Transport::kUcx) && wire_.stream().transport() == Transport::kTcp) {
      attempt([&] { fabric = std::make_unique<UcxStream>(wire_.stream()); });
    }
    if (!fabric) welcome.code = Code::kUnavailable;
  }
  welcome.mac = sign(welcome);
  wire_.queue(bytes_of(welcome));
  if (welcome.code == Code::kUnavailable) throw Error(welcome.code, "the peer asked for UCX");
  if (fabric) wire_.change_to(std::move(fabric));
}

}  // namespace ferry

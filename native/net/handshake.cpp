#include "net/handshake.hpp"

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

struct ProbeToken {
  Token token = random_token();
};

}  // namespace

std::unique_ptr<Stream> Target::connect() const {
  auto first = std::ranges::find(stream_types(), StreamType::Reach::kAddress, &StreamType::reach);
  return (stream->reach == StreamType::Reach::kUpgrade ? *first : stream)
      ->connect(hello.owner, endpoint);
}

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

template <class Frame>
Digest Handshake::sign(std::string_view role, Frame frame) const {
  frame.mac = {};
  const Key& key = settings_.key;
  return key ? hmac(*key, std::string(role).append(transcript_).append(bytes_of(frame))) : Digest{};
}

PeerInfo Handshake::peer() const {
  SameHost* local = wire_.stream().same_host();
  return {local ? local->peer() : LocalPeer{}, theirs_};
}

Capabilities Handshake::own_capabilities() const {
  if (!peer().process.same_user) return {settings_.transports};
  const Token& token = per_process<ProbeToken>().token;
  return {settings_.transports, 0, reinterpret_cast<uintptr_t>(&token), token};
}

Coroutine Handshake::greet(Target target) {
  const Key& key = settings_.key;
  const StreamType& stream = *target.stream;
  Hello hello = target.hello;
  hello.nonce = random_token();
  hello.keyed = key.has_value();
  hello.upgrade = stream.reach == StreamType::Reach::kUpgrade ? stream.info.bit + 1 : 0;
  say(Preamble{});
  say(hello);

  Preamble preamble;
  while (!hear(preamble)) co_await Pause{};
  check_magic(preamble);
  check_version(preamble);
  Challenge challenge;
  while (!hear(challenge)) co_await Pause{};
  if (challenge.keyed && !key) throw_denied("the owner asks for a key and this engine has none");
  if (!challenge.keyed && key) throw_denied("this engine has a key and the owner has none");

  Proof proof{};
  target.own_address.copy(proof.address.data(), proof.address.size() - 1);
  proof.capabilities = own_capabilities();
  proof.mac = sign("client", proof);
  wire_.queue(bytes_of(proof));

  while (!wire_.read(welcome_)) co_await Pause{};
  if (welcome_.code == Code::kDenied) throw_denied("the owner refused the key");
  if (!same_secret(welcome_.mac, sign("owner", welcome_)))
    throw_denied("the owner does not know the key");
  theirs_ = welcome_.capabilities;
  if (welcome_.code == Code::kUnavailable) {
    throw Error(Code::kUnavailable, theirs_.transports.has(stream.info.bit)
                                        ? "the peer could not start this transport"
                                        : "not among the peer's transports");
  }
  if (welcome_.code != Code::kOk) {
    if (hello.owner == Token{})
      throw Error(Code::kUnavailable, "the engine there publishes nothing");
    throw Error(Code::kStale,
                "the ticket is stale: its owner is gone, and another engine has its address");
  }
  if (hello.upgrade != 0) wire_.change_to(stream.upgrade(wire_.stream()));
}

Coroutine Handshake::challenge() {
  peer_host_ = peer_host_of(wire_.stream().fd());
  Preamble preamble;
  while (!hear(preamble)) co_await Pause{};
  if (preamble.magic != kMagic)
    throw Error(Code::kInvalid, "the peer does not speak tensorferry's protocol");
  if (preamble.version != kWireVersion) say(Preamble{});
  check_version(preamble);
  while (!hear(hello_)) co_await Pause{};
  say(Preamble{});
  say(Challenge{random_token(), settings_.key.has_value()});
  // The client sees the same mismatch in the challenge, and goes no further.
  if (hello_.keyed && !settings_.key) throw_denied("the peer has a key and this engine has none");
  if (!hello_.keyed && settings_.key) throw_denied("the peer has no key");

  Proof proof;
  while (!wire_.read(proof)) co_await Pause{};
  if (!same_secret(proof.mac, sign("client", proof))) {
    // The refusal is unsigned, so that a stranger gets nothing to guess the key from.
    Welcome refusal{};
    refusal.code = Code::kDenied;
    wire_.queue(bytes_of(refusal));
    throw_denied("the peer does not know the key");
  }
  theirs_ = proof.capabilities;
  proof.address.back() = '\0';
  peer_address_ = printable(proof.address.data());
}

void Handshake::answer(Welcome welcome) {
  // Upgrade only after admission, so that the new stream parses nothing from a stranger.
  std::unique_ptr<Stream> upgraded;
  Status refusal{Code::kUnavailable,
                 "the peer asked for a transport that this engine cannot start"};
  if (welcome.code == Code::kOk && hello_.upgrade != 0) {
    const StreamType* wanted = stream_type_with(hello_.upgrade - 1);
    if (wanted && settings_.transports.has(wanted->info.bit) && !wire_.stream().same_host())
      attempt([&] { upgraded = wanted->upgrade(wire_.stream()); });
    if (!upgraded) welcome.code = Code::kUnavailable;
  }
  if (welcome.code != Code::kStale) welcome.capabilities = own_capabilities();
  welcome.mac = sign("owner", welcome);
  wire_.queue(bytes_of(welcome));
  if (welcome.code == Code::kUnavailable) throw Error(refusal);
  if (upgraded) wire_.change_to(std::move(upgraded));
}

}  // namespace ferry

#include "net/handshake.hpp"

#include "net/openssl.hpp"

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
                    " and this tensorferry speaks " + std::to_string(kWireVersion) +
                    ": install the same release at both ends");
  }
}

void check_refusal(Code code, uint32_t cause_bytes) {
  if ((code != Code::kStale && code != Code::kDenied && code != Code::kUnavailable) ||
      cause_bytes > kMaxRefusalBytes) {
    throw_malformed("its refusal has an unknown code, or is too long");
  }
}

struct ProbeToken {
  Token token = random_token();
};

}  // namespace

Error wrong_owner(const Hello& hello) {
  if (hello.owner == Token{}) return {Code::kUnavailable, "the engine there publishes nothing"};
  return {Code::kStale,
          "the ticket is stale: its owner is gone, and another engine has its address"};
}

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

void Handshake::derive_root(const Token& secret) {
  bool keyed = terms_ & Challenge::kKeyed;
  if (trusted() && !keyed) return;
  // This is HKDF's extraction, with the transcript as its salt.
  std::string material(bytes_of(trusted() ? Token{} : secret));
  root_ = hmac(transcript_, keyed ? material + network_.security.key().value() : material);
}

template <class Frame>
Digest Handshake::sign(std::string_view role, Frame frame) const {
  frame.mac = {};
  return root_ ? hmac(bytes_of(*root_), std::string(role).append(bytes_of(frame))) : Digest{};
}

Error Handshake::wrong_secret() const {
  if (terms_ & Challenge::kKeyed) return key_refusal("the two ends have different keys");
  return {Code::kDenied, "the ticket's secret is wrong, or the traffic was changed on its way"};
}

bool Handshake::proved_key() const {
  return terms_ & Challenge::kKeyed || trusted() || network_.security.admits_anyone();
}

PeerInfo Handshake::peer() const {
  SameHost* local = wire_.stream().same_host();
  return {local ? local->peer() : LocalPeer{}, theirs_};
}

Capabilities Handshake::own_capabilities() const {
  TransportSet transports = network_.settings.transports;
  if (!peer().process.same_user) return {transports};
  const Token& token = per_process<ProbeToken>().token;
  return {transports, 0, reinterpret_cast<uintptr_t>(&token), token};
}

Hello Handshake::hello_for(const Target& target) const {
  const SecurityPolicy& policy = network_.security;
  const StreamType& stream = *target.stream;
  bool same_user = peer().process.same_user;
  Hello hello = target.hello;
  hello.nonce = random_token();
  hello.upgrade = stream.reach == StreamType::Reach::kUpgrade ? stream.info.bit + 1 : 0;
  hello.security = policy.level();
  hello.flags = (same_user ? Hello::kSameUser : 0) | (policy.key() ? Hello::kHasKey : 0) |
                (policy.demands_key(hello.credential, same_user) ? Hello::kDemandsKey : 0);
  if (!wire_.stream().same_host())
    hello.ends = ends_seen_by_client(wire_.stream().fd(), target.endpoint);
  return hello;
}

// An impostor could offer weaker terms than the client's hello asked for.
void Handshake::check_terms() const {
  bool keyed = terms_ & Challenge::kKeyed, local = wire_.stream().same_host();
  bool may_encrypt = hello_.security == Security::kEncrypt && !local && can_encrypt(hello_);
  bool must_encrypt = may_encrypt && hello_.ends == HostEnds{};
  if ((trusted() && !(hello_.flags & Hello::kSameUser)) ||
      (keyed ? !(hello_.flags & Hello::kHasKey) : hello_.flags & Hello::kDemandsKey) ||
      (uses_tls() ? !may_encrypt : must_encrypt)) {
    throw Error(Code::kDenied, "the peer offers less security than this engine demands");
  }
}

std::unique_ptr<Stream> Handshake::start_upgrade(const StreamType& type, Role role,
                                                 std::string peer_name) {
  int base = wire_.stream().type().info.bit;
  return type.upgrade({wire_.stream(), network_, role, std::move(peer_name),
                       network_.settings.transports.has(base) && theirs_.transports.has(base)});
}

Coroutine Handshake::secure(Role role) {
  if (trusted()) co_return;
  std::optional<Digest> secret = hmac(bytes_of(*root_), "session");
  if (uses_tls()) {
    std::unique_ptr<EncryptedStream> made = wire_.stream().encrypt(role, *secret);
    EncryptedStream& stream = *made;
    wire_.change_to(std::move(made));
    while (!(secret = stream.negotiate())) co_await Pause{};
  }
  keys_ = SessionKeys(*secret);
}

Coroutine Handshake::greet(Target target) {
  hello_ = hello_for(target);
  say(Preamble{});
  say(hello_);

  Preamble preamble;
  while (!hear(preamble)) co_await Pause{};
  check_magic(preamble);
  check_version(preamble);
  Challenge challenge;
  while (!hear(challenge)) co_await Pause{};
  if (challenge.code != Code::kOk) {
    check_refusal(challenge.code, challenge.cause_bytes);
    std::string cause;
    while (!wire_.read(cause, challenge.cause_bytes)) co_await Pause{};
    throw Error(challenge.code, printable(cause));
  }
  terms_ = challenge.terms;
  check_terms();
  derive_root(target.secret);

  Proof proof{};
  target.own_address.copy(proof.address.data(), proof.address.size() - 1);
  proof.capabilities = own_capabilities();
  proof.mac = sign("client", proof);
  wire_.queue(bytes_of(proof));

  while (!wire_.read(welcome_)) co_await Pause{};
  if (welcome_.code == Code::kDenied || !same_secret(welcome_.mac, sign("owner", welcome_)))
    throw wrong_secret();
  theirs_ = welcome_.capabilities;
  if (welcome_.code != Code::kOk) {
    check_refusal(welcome_.code, welcome_.cause_bytes);
    std::string cause;
    while (!wire_.read(cause, welcome_.cause_bytes)) co_await Pause{};
    throw Error(welcome_.code, printable(cause));
  }
  for (Coroutine securing = secure(Role::kClient); !securing.step();) co_await Pause{};
  if (hello_.upgrade != 0)
    wire_.change_to(start_upgrade(*target.stream, Role::kClient, target.name));
}

Coroutine Handshake::challenge(FindSecret find_secret) {
  int socket = wire_.stream().fd();
  peer_host_ = peer_host_of(socket);
  Preamble preamble;
  while (!hear(preamble)) co_await Pause{};
  if (preamble.magic != kMagic)
    throw Error(Code::kInvalid, "the peer does not speak tensorferry's protocol");
  if (preamble.version != kWireVersion) say(Preamble{});
  check_version(preamble);
  while (!hear(hello_)) co_await Pause{};
  if (hello_.security > Security::kEncrypt || hello_.credential > Credential::kLink)
    throw Error(Code::kInvalid, "the peer's hello has an unknown security or credential");
  say(Preamble{});

  Token secret;
  Status admitted = attempt([&] {
    // A proxy on this host makes the two views differ, and may lead anywhere.
    bool direct = wire_.stream().same_host() ||
                  (hello_.ends != HostEnds{} && hello_.ends == ends_seen_by_server(socket));
    bool same_user = peer().process.same_user && hello_.flags & Hello::kSameUser;
    // A peer at the wrong listener must not be told that a key would help.
    secret = find_secret(hello_, same_user);
    terms_ = network_.security.terms_for(hello_, same_user, direct);
    if (trusted() && !(terms_ & Challenge::kKeyed)) return;
    if (Status loaded = attempt(OpenSsl::get); !loaded.ok())
      throw Error(Code::kUnavailable, "at the end that listens, " + loaded.cause);
  });
  if (!admitted.ok()) {
    std::string cause = admitted.cause.substr(0, kMaxRefusalBytes);
    say(Challenge{.code = admitted.code, .cause_bytes = static_cast<uint32_t>(cause.size())});
    wire_.queue(cause);
    throw Error(admitted);
  }
  say(Challenge{.nonce = random_token(), .terms = terms_});
  derive_root(secret);

  Proof proof;
  while (!wire_.read(proof)) co_await Pause{};
  if (!same_secret(proof.mac, sign("client", proof))) {
    // The refusal is unsigned, so that a stranger gets nothing to guess the key from.
    wire_.queue(bytes_of(Welcome{.code = Code::kDenied}));
    throw wrong_secret();
  }
  theirs_ = proof.capabilities;
  proof.address.back() = '\0';
  peer_address_ = printable(proof.address.data());
}

Coroutine Handshake::answer(Welcome welcome) {
  std::unique_ptr<Stream> upgraded;
  std::string cause;
  if (hello_.upgrade != 0) {
    const StreamType* wanted = stream_type_with(hello_.upgrade - 1);
    cause = "not among the peer's transports";
    if (wanted && network_.settings.transports.has(wanted->info.bit) &&
        !wire_.stream().same_host()) {
      Status started =
          attempt([&] { upgraded = start_upgrade(*wanted, Role::kServer, peer_address_); });
      cause = started.ok() ? "" : "the peer could not start this transport: " + started.cause;
    }
  }
  if (!cause.empty()) welcome.code = Code::kUnavailable;
  welcome.cause_bytes = std::min<size_t>(cause.size(), kMaxRefusalBytes);
  welcome.capabilities = own_capabilities();
  welcome.mac = sign("owner", welcome);
  wire_.queue(bytes_of(welcome));
  if (welcome.code != Code::kOk) {
    wire_.queue(cause.substr(0, welcome.cause_bytes));
    throw Error(welcome.code, "it asked for a transport, and was told: " + cause);
  }
  for (Coroutine securing = secure(Role::kServer); !securing.step();) co_await Pause{};
  if (upgraded) wire_.change_to(std::move(upgraded));
}

}  // namespace ferry

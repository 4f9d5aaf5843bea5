// How a channel comes to be open: the handshake, and then an opening frame each way.

#include "messaging/channel_manager.hpp"
#include "messaging/listener.hpp"

namespace ferry {

static Token stripe_key_in(const Hello& hello) {
  return std::bit_cast<Token>(std::array{hello.link, hello.epoch});
}

bool Channel::owns_stripe(const Hello& hello) const {
  return accepted_ && stripe_key_ != Token{} && same_secret(stripe_key_, stripe_key_in(hello));
}

void Channel::connect(Target target, Duration timeout) {
  auto key = std::bit_cast<std::array<uint64_t, 2>>(random_token());
  target.hello.link = key[0];
  target.hello.epoch = key[1];
  peer_.name = target.name;
  opening_time_ = timeout;
  opening_ = greet(std::move(target));
}

void Channel::answer(std::shared_ptr<ChannelListener> listener) {
  opening_ = admit(std::move(listener));
}

Coroutine Channel::greet(Target target) {
  Coroutine greeting = handshake().greet(target);
  for (bool greeted = false; !greeted;) {
    Status status = attempt([&] { greeted = greeting.step(); });
    // Something else has the address, and a channel has no ticket that could be stale.
    if (status.code == Code::kStale) status.code = Code::kPeerLost;
    if (!status.ok()) throw Error(status);
    if (!greeted) co_await Pause{};
  }
  peer_.listener = handshake().welcome().owner;
  peer_.transports = handshake().welcome().capabilities.transports;
  if (target.hello.purpose == Purpose::kInquiry) {
    opened_->finish({});
    throw Error(Code::kClosed, "the inquiry has been answered");
  }
  note_established();
  target.hello.purpose = Purpose::kStripe;
  target.hello.owner = peer_.listener;
  stripes_->set_target(std::move(target));
  wire().queue(bytes_of(ChannelFrame{.kind = ChannelFrame::kOpen}));
  for (Coroutine reading = read_opening(); !reading.step();) co_await Pause{};
}

Token Channel::find_secret(const Hello& hello) const {
  if (hello.purpose == Purpose::kTransfers || hello.purpose > Purpose::kStripe)
    throw wrong_owner(hello);
  const std::optional<RegionKey>& own = params_.secret;
  if (hello.credential == Credential::kNone) {
    if (own) throw Error(Code::kDenied, "the listener admits only the members of its group");
    return {};
  }
  if (!own || hello.credential != Credential::kTicket || hello.credential_id != own->id)
    throw Error(Code::kStale, "the listener is gone, and another has its address");
  return own->secret;
}

Coroutine Channel::admit(std::shared_ptr<ChannelListener> listener) {
  Coroutine challenge =
      handshake().challenge([this](const Hello& hello, bool) { return find_secret(hello); });
  while (!challenge.step()) co_await Pause{};
  Purpose purpose = handshake().hello().purpose;
  auto stripes = purpose == Purpose::kStripe ? manager_->stripes_for(handshake().hello()) : nullptr;
  Coroutine answer = handshake().answer({.owner = listener->listener().id()});
  while (!answer.step()) co_await Pause{};
  if (stripes) {
    establish();
    hand_over([stripes](Wire wire) { stripes->adopt(std::move(wire)); });
  }
  if (purpose != Purpose::kChannel) throw Error(Code::kClosed, "the peer wants no channel");

  peer_.name = handshake().peer_address();
  for (Coroutine reading = read_opening(); !reading.step();) co_await Pause{};
  note_established(stripe_key_in(handshake().hello()));
  Status taken = attempt([&] {
    if (!uses(context_.settings.transports, wire().stream().type())) {
      throw Error(Code::kUnavailable, "not among the peer's transports");
    }
    accepted_ = true;
    listener->take(self());
  });
  if (taken.ok()) {
    wire().queue(bytes_of(ChannelFrame{.kind = ChannelFrame::kOpen}));
    co_return;
  }
  state_.queue({.kind = ChannelFrame::kGoodbye, .tag = static_cast<uint64_t>(taken.code)},
               taken.cause);
  wire().queue(state_.outbox);
  throw Error(taken);
}

void Channel::note_established(Token stripe_key) {
  const StreamType& type = wire().stream().type();
  stream_ = &type.info;
  peer_.encrypted = handshake().encrypted();
  series_.emplace(context_.metrics, peer_.name);
  stripe_key_ = stripe_key;
  state_.stripes = stripes_ = std::make_shared<Stripes>(context_, self(), type.bulk_bytes);
  establish();
  if (!peer_memory()->trusted()) return;
  state_.own_words = same_host()->own_words();
  state_.peer_words = same_host()->peer_words();
}

Coroutine Channel::read_opening() {
  ChannelFrame frame;
  while (!wire().read(frame)) co_await Pause{};
  if (frame.kind == ChannelFrame::kGoodbye && frame.body_bytes <= kMaxGoodbyeBytes) {
    std::string refusal;
    while (!wire().read(refusal, frame.body_bytes)) co_await Pause{};
    bool gone = frame.tag == static_cast<uint64_t>(Code::kPeerLost);
    throw Error(gone ? Code::kPeerLost : Code::kUnavailable, printable(refusal));
  }
  if (frame.kind != ChannelFrame::kOpen || frame.body_bytes != 0)
    throw_malformed("it did not open the channel");
}

}  // namespace ferry

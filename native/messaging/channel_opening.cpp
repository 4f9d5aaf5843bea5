// How a channel comes to be open: the handshake, and then an opening frame each way.

#include "messaging/listener.hpp"
#include "messaging/switchboard.hpp"

namespace ferry {

void Channel::dial(Dialling dialling) {
  peer_.name = dialling.name;
  opening_time_ = dialling.timeout;
  opening_ = greet(std::move(dialling));
}

void Channel::answer(std::shared_ptr<ChannelListener> listener) {
  opening_time_ = kHandshakeTime;
  opening_ = admit(std::move(listener));
}

Routine Channel::greet(Dialling dialling) {
  Routine greeting = handshake_.greet(dialling.hello, dialling.own_address);
  for (bool greeted = false; !greeted;) {
    Status status = attempt([&] { greeted = greeting.step(); });
    if (handshake_.welcome().code == Code::kStale && status.code != Code::kDenied) {
      throw Error(Code::kPeerLost, "this is an engine's own port, and not one of its listeners");
    }
    if (!status.ok()) throw Error(status);
    if (!greeted) co_await Pause{};
  }
  peer_.listener = handshake_.welcome().owner;
  peer_.transports = handshake_.welcome().transports;
  if (dialling.hello.purpose == Purpose::kInquiry) {
    opened_->finish({});
    throw Error(Code::kClosed, "the inquiry has been answered");
  }
  queue_opening();
  for (Routine reading = read_opening(); !reading.step();) co_await Pause{};
}

Routine Channel::admit(std::shared_ptr<ChannelListener> listener) {
  for (Routine challenge = handshake_.challenge(); !challenge.step();) co_await Pause{};
  Purpose purpose = handshake_.hello().purpose;
  Welcome welcome{};
  if (purpose == Purpose::kChannel || purpose == Purpose::kInquiry) {
    welcome.owner = listener->id();
    welcome.transports = context_.settings.transports;
  } else {
    welcome.code = Code::kStale;
  }
  handshake_.answer(welcome);
  if (purpose != Purpose::kChannel) throw Error(Code::kClosed, "the peer wants no channel");

  peer_.name = handshake_.peer_address();
  for (Routine reading = read_opening(); !reading.step();) co_await Pause{};
  Status taken = attempt([&] {
    if (!ring() && !context_.settings.transports.has(peer_.stream)) {
      throw Error(Code::kUnavailable, "not among the peer's transports");
    }
    accepted_ = true;
    listener->take(self());
  });
  if (taken.ok()) {
    queue_opening();
    co_return;
  }
  line_.queue({.kind = ChannelFrame::kGoodbye}, taken.cause);
  wire().queue(line_.outbox);
  throw Error(taken);
}

void Channel::queue_opening() {
  Opening ours{.transports = context_.settings.transports};
  if (ring() && ring()->peer().same_user) {
    ours.probe = reinterpret_cast<uintptr_t>(&switchboard_->token());
    ours.token = switchboard_->token();
  }
  wire().queue(bytes_of(ChannelFrame{.kind = ChannelFrame::kOpen, .body_bytes = sizeof ours}));
  wire().queue(bytes_of(ours));
}

Routine Channel::read_opening() {
  ChannelFrame frame;
  while (!wire().read(frame)) co_await Pause{};
  if (frame.kind == ChannelFrame::kGoodbye && frame.body_bytes <= kMaxGoodbyeBytes) {
    std::string refusal;
    while (!wire().read(refusal, frame.body_bytes)) co_await Pause{};
    throw Error(Code::kUnavailable, printable(refusal));
  }
  Opening theirs;
  if (frame.kind != ChannelFrame::kOpen || frame.body_bytes != sizeof theirs) {
    throw_malformed("it did not open the channel");
  }
  while (!wire().read(theirs)) co_await Pause{};

  peer_.transports = theirs.transports;
  peer_.stream = wire().stream().transport();
  line_.transports.bits = theirs.transports.bits & context_.settings.transports.bits;
  if (!ring()) co_return;
  if (!ring()->peer().same_user) {
    peer_.why_not_pulled = "the peer is another user";
    co_return;
  }
  line_.trusted_ring = ring();
  if (line_.transports.has(Transport::kCma)) peer_.why_no_cma = inbound_.try_cma(theirs);
}

}  // namespace ferry

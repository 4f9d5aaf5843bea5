// How the frames of an open channel are read and written.

#include "messaging/channel.hpp"

namespace ferry {
namespace {

// Caps the outbox, so that a peer that never reads its replies cannot exhaust our memory.
constexpr size_t kMaxOutboxBytes = 4 * kOfferWindow;

uint64_t max_body_of(ChannelFrame::Kind kind) {
  if (kind == ChannelFrame::kOffer) return kOfferWindow;
  if (kind == ChannelFrame::kEager) return kEagerWindow;
  return kind == ChannelFrame::kGoodbye ? kMaxGoodbyeBytes : 0;
}

}  // namespace

Coroutine Channel::read_frames() {
  while (true) {
    ChannelFrame frame;
    while (!wire().read(frame)) co_await Pause{};
    if (frame.body_bytes > max_body_of(frame.kind)) throw_malformed("a frame is too long");
    if (state_.outbox.size() > kMaxOutboxBytes)
      throw_malformed("it has left over 64 MiB of replies unread");
    std::string body;
    while (!wire().read(body, frame.body_bytes)) co_await Pause{};

    if (frame.kind == ChannelFrame::kEager) {
      uint64_t charge = kMessageCharge + body.size() + frame.nbytes;
      if (frame.nbytes > kMaxEagerBytes || (eager_held_ += charge) > kEagerWindow) {
        throw_malformed("it sent an eager message of over 64 KiB, or over 4 MiB of them");
      }
      std::shared_ptr<Message> message = message_for(frame);
      message->note = std::move(body);
      message->charge = charge;
      message->bytes.reserve(frame.nbytes);
      while (!wire().read(message->bytes, frame.nbytes)) co_await Pause{};
      if (!stopping_) matcher_for(message->key)->deliver(std::move(message));
    } else if (frame.kind == ChannelFrame::kChunk) {
      Extent extent{};
      std::shared_ptr<Receive> receive = inbound_.place_chunk(frame, extent);
      Payload payload{.gate = receive, .left = frame.nbytes};
      if (receive) payload.cursor = Cursor(receive->params().layout, {&extent, 1});
      for (uint64_t left = payload.left; !wire().read(payload); left = payload.left) {
        if (payload.left != left) note_progress();
        co_await Pause{};
      }
      note_progress();
      if (receive && payload.fate == Payload::kUnmapped) receive->finish(payload.failure);
      inbound_.chunk_read(frame, payload.left);
    } else {
      handle(frame, body);
    }
    // Asking the stream again would mostly find nothing, and delay what this frame has completed.
    if (!wire().has_input() && (frame.kind != ChannelFrame::kChunk || inbound_.has_completed()))
      co_await Pause{};
  }
}

std::shared_ptr<Message> Channel::message_for(const ChannelFrame& frame) {
  if (frame.nbytes > params_.max_message_bytes && !stopping_) {
    std::string cause = "a message of " + std::to_string(frame.nbytes) +
                        " bytes is past the receiver's limit of " +
                        std::to_string(params_.max_message_bytes);
    say_goodbye({Code::kPeerLost, "the channel was ended: " + cause}, cause);
  }
  auto message = std::make_shared<Message>();
  message->key = {frame.space, frame.tag};
  message->form = frame.form;
  message->nbytes = frame.nbytes;
  message->origin = self();
  return message;
}

void Channel::handle(const ChannelFrame& frame, const std::string& body) {
  if (frame.kind == ChannelFrame::kGoodbye) {
    if (body.empty()) throw Error(Code::kPeerClosed, "the peer has closed the channel");
    throw Error(Code::kPeerLost, "the peer ended the channel: " + printable(body));
  }
  if (stopping_) return;
  switch (frame.kind) {
    case ChannelFrame::kPing:
      return state_.queue({.kind = ChannelFrame::kPong});
    case ChannelFrame::kPong:
      return;
    case ChannelFrame::kProgress:
      return heartbeat_.note_progress(now());
    case ChannelFrame::kOffer: {
      if (frame.flags & ChannelFrame::kWithSegments) receive_segments();
      std::shared_ptr<Message> message = message_for(frame);
      if (stopping_) return;
      message->offer = frame.id;
      Decoder fields(body);
      fields.get_list(message->memory);
      message->on_device = frame.flags & ChannelFrame::kFromDevice;
      message->note = fields.rest();
      inbound_.add_offer(message, body.size());
      matcher_for(message->key)->deliver(message);
      if (params_.pooled && frame.space == MatchKey::kActive) inbound_.absorb(message);
      return;
    }
    case ChannelFrame::kWithdraw:
      return inbound_.withdrawn(frame.id, frame.flags & ChannelFrame::kCopied);
    case ChannelFrame::kCredit:
    case ChannelFrame::kFetch:
    case ChannelFrame::kPulling:
    case ChannelFrame::kPause:
    case ChannelFrame::kDone:
      return outbound_.hear(frame);
    default:
      throw_malformed("a frame is of an unknown kind");
  }
}

void Channel::write() {
  if (write_failure_.ok()) write_failure_ = attempt([this] { writer_.step(); });
}

Coroutine Channel::write_frames() {
  while (true) {
    flushed_ = false;
    outbound_.announce();
    size_t taken = state_.outbox.size();
    bool last = leaving_;
    wire().queue(state_.outbox);
    state_.outbox.clear();
    if (std::exchange(state_.owes, false)) owed_until_ = UINT64_MAX;
    while (!wire().flush()) co_await Pause{};
    if (owed_until_ == UINT64_MAX) owed_until_ = wire().bytes_sent();
    if (last) break;

    std::optional<Outbound::Chunk> chunk = outbound_.next_chunk();
    if (chunk) {
      wire().queue(bytes_of(chunk->frame));
      Payload payload{.gate = chunk->send,
                      .cursor = Cursor(chunk->send->params().layout, {&chunk->extent, 1}),
                      .left = chunk->extent.length};
      while (!wire().write(payload)) co_await Pause{};
      if (payload.fate == Payload::kUnmapped) chunk->send->finish(payload.failure);
    } else if (state_.outbox.empty() && (taken == 0 || !outbound_.has_waiting())) {
      flushed_ = true;
      co_await Pause{};
    }
  }
  // Wakes a peer whose reactor is not watching for input.
  shutdown(wire().stream().fd(), SHUT_WR);
  flushed_ = true;
}

}  // namespace ferry

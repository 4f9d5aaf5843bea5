#include "messaging/stripe_connection.hpp"

namespace ferry {

constexpr size_t kMaxRequestedPieces = 3;
// Giving up early costs little, since the channel's own connection then takes over.
constexpr Duration kStripeTimeout = std::chrono::seconds(5);
constexpr Duration kIdleStripeTime = std::chrono::seconds(10);

StripeConnection::StripeConnection(Wire wire, Network& network, std::shared_ptr<Stripes> stripes,
                                   std::optional<Target> target)
    : Connection(std::move(wire), network),
      stripes_(std::move(stripes)),
      connects_(target.has_value()),
      reader_(read_frames()),
      writer_(write_frames()) {
  if (target) {
    greeting_ = handshake().greet(std::move(*target));
  } else {
    establish();
  }
}

void StripeConnection::advance(bool) {
  if (!established()) {
    if (!greeting_.step()) return void(wire().flush());
    establish();
  }
  reader_.step();
  writer_.step();
}

Coroutine StripeConnection::read_frames() {
  while (true) {
    ChannelFrame frame;
    while (!wire().read(frame)) co_await Pause{};
    if (frame.kind == ChannelFrame::kFetch && wanted_.size() < kMaxRequestedPieces) {
      wanted_.push_back(frame);
      continue;
    }
    if (frame.kind != ChannelFrame::kChunk || requested_.empty())
      throw_malformed("it sent a piece that was not requested, or requested too many");
    const Stripes::Piece& piece = requested_.front();
    Receive& receive = *piece.fetch->receive;
    arriving_ = {.gate = piece.fetch->receive,
                 .cursor = Cursor(receive.params().layout, {&piece.extent, 1}),
                 .left = piece.extent.length};
    for (uint64_t left = arriving_.left; !wire().read(arriving_); left = arriving_.left) {
      if (arriving_.left != left) stripes_->note_progress();
      co_await Pause{};
    }
    stripes_->note_progress();
    Payload ended = std::exchange(arriving_, {});
    if (ended.fate == Payload::kUnmapped) receive.finish(ended.failure);
    bool whole = !ended.cut_short && ended.fate == Payload::kIntact;
    stripes_->end_piece(piece, piece.extent.length - ended.left,
                        whole ? Status{} : Status{Code::kCancelled, "the message was withdrawn"});
    requested_.pop_front();
  }
}

Coroutine StripeConnection::write_frames() {
  while (true) {
    while (requested_.size() < kMaxRequestedPieces) {
      std::optional<Stripes::Piece> piece = stripes_->next_piece();
      if (!piece) break;
      if (requested_.empty()) moved_at_ = now();
      wire().queue(bytes_of(ChannelFrame{.kind = ChannelFrame::kFetch,
                                         .id = piece->fetch->offer,
                                         .tag = piece->extent.offset,
                                         .nbytes = piece->extent.length}));
      requested_.push_back(std::move(*piece));
    }
    if (wanted_.empty()) {
      wire().flush();
      co_await Pause{};
      continue;
    }
    ChannelFrame frame = wanted_.front();
    wanted_.pop_front();
    Extent extent{frame.tag, frame.nbytes};
    // Without a gate, the payload is cut short at once.
    Payload payload{.left = extent.length};
    std::shared_ptr<Send> send = stripes_->find(frame.id);
    if (send) {
      if (extent.offset > send->nbytes() || extent.length > send->nbytes() - extent.offset)
        throw_malformed("it requested a piece past the end of its message");
      send->note_streaming();
      payload.gate = send;
      payload.cursor = Cursor(send->params().layout, {&extent, 1});
    }
    wire().queue(bytes_of(ChannelFrame{.kind = ChannelFrame::kChunk}));
    while (!wire().write(payload)) co_await Pause{};
    if (payload.fate == Payload::kUnmapped) send->finish(payload.failure);
  }
}

void StripeConnection::on_tidy() {
  uint64_t moved = wire().bytes_received() + bytes_delivered();
  if (std::exchange(bytes_moved_, moved) != moved) moved_at_ = now();
  if (!established() || !requested_.empty())
    require(check_timeout(kStripeTimeout, now() - moved_at_, kPeerIsSilent));
  if (connects_ && now() - moved_at_ > kIdleStripeTime)
    throw Error(Code::kClosed, "the idle connection was closed");
}

void StripeConnection::on_closing(const Status& why) {
  if (why.code != Code::kCancelled && (!established() || !requested_.empty())) stripes_->log_loss();
  greeting_ = {};
  reader_ = {};
  writer_ = {};
  for (const Stripes::Piece& piece : std::exchange(requested_, {})) {
    Payload begun = std::exchange(arriving_, {});
    auto end = [=, stripes = stripes_, landed = begun.gate ? piece.extent.length - begun.left : 0] {
      stripes->end_piece(piece, landed, why);
    };
    // The receive may go on to another message, so an upload of this one must land first.
    begun.copying ? begun.copying->when_done(end) : end();
  }
}

}  // namespace ferry

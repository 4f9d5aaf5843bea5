#include "messaging/message.hpp"

#include "device/copy.hpp"
#include "device/staging_threads.hpp"
#include "memory/allocate.hpp"
#include "messaging/channel.hpp"
#include "messaging/tag_matcher.hpp"
#include "messaging/type_note.hpp"

namespace ferry {
namespace {

void copy_head(const Layout& to, const Layout& from, uint64_t nbytes) {
  if (nbytes == 0) return;
  Extent head{0, nbytes};
  Cursor out(to, {&head, 1}), in(from, {&head, 1});
  copy(out, in, nbytes);
}

void append_bytes(std::string& out, const Layout& from) {
  size_t start = out.size();
  out.resize(start + from.nbytes());
  copy_head(layout_of(out.data() + start, from.nbytes()), from, from.nbytes());
}

Status withdrawn() { return {Code::kStale, "its sender has withdrawn the message"}; }

}  // namespace

Layout layout_of(void* bytes, uint64_t nbytes) {
  Layout layout;
  layout.append(Span::contiguous(bytes, nbytes));
  return layout;
}

std::shared_ptr<std::byte> copy_of_bytes(const Layout& from) {
  std::shared_ptr<std::byte> bytes = allocate_private(from.nbytes());
  copy_head(layout_of(bytes.get(), from.nbytes()), from, from.nbytes());
  return bytes;
}

void Message::release_charge() {
  if (uint64_t freed = charge.exchange(0)) {
    if (auto channel = origin.lock())
      room ? channel->free_active(freed) : channel->give_credit(freed);
  }
}

std::shared_ptr<Message> Message::with_room() const {
  auto held = std::make_shared<Message>();
  held->key = key;
  held->form = form;
  held->nbytes = nbytes;
  held->note = note;
  held->origin = origin;
  held->order = order;
  held->room = allocate_private(nbytes);
  return held;
}

Layout Message::layout() {
  return layout_of(room ? static_cast<void*>(room.get()) : bytes.data(), nbytes);
}

MessageOp::MessageOp(std::shared_ptr<Channel> channel, Params params)
    : channel_(std::move(channel)), params_(std::move(params)) {
  if (channel_) channel_->count_op(1, params_.timeout.has_value());
}

bool MessageOp::ready() const {
  return !params_.ready || (params_.ready->done() && params_.ready->outcome().ok());
}

void MessageOp::settle() {
  if (params_.ready) params_.ready->finish({Code::kCancelled, "its message has ended"});
  // This call tells the user that the peer is lost, so closing the channel need not.
  if (channel_ && outcome().code == Code::kPeerLost && !report()) channel_->ended()->mark_seen();
  if (channel_) channel_->count_op(-1, params_.timeout.has_value());
}

void MessageOp::progress(Instant deadline) {
  if (!channel_ || closed() || polled_.exchange(true)) return;
  ProgressGuard polling = guard();
  ProgressGuard::poll({&polling, 1}, deadline);
}

ProgressGuard MessageOp::guard() { return ProgressGuard(*channel_, this, params_.layout.nbytes()); }

void MessageOp::start_under(ProgressGuard& guard) {
  start();
  if (!done() || channel_->has_tasks()) guard.turn();
}

Send::Send(std::shared_ptr<Channel> channel, Params params, uint8_t form, std::string note)
    : MessageOp(std::move(channel), std::move(params)), form_(form), note_(std::move(note)) {
  if (form == 0) note_ = type_note_of(this->params().layout);
}

void Send::start() {
  if (note_.size() > kMaxNoteBytes)
    return void(finish({Code::kInvalid, "describing these buffers takes more than 8 MiB"}));
  downloading_ = params().layout.on_device() && nbytes() <= kMaxEagerBytes;
  if (downloading_ && !params().ready) download();
  channel()->send(shared_from_this());
  if (!params().ready) return;
  params().ready->when_done([self = shared_from_this()] {
    if (!self->MessageOp::ready()) self->finish(self->params().ready->outcome());
    if (!self->downloading_) return self->channel()->resume_sending();
    run_on_staging_thread([self] {
      self->download();
      attempt([&] { self->channel()->resume_sending(); });
    });
  });
}

void Send::download() {
  Pin pin(this);
  if (!pin) return;
  Status status = attempt([this] { append_bytes(downloaded_, params().layout); });
  status.ok() ? void(downloading_ = false) : void(finish(std::move(status)));
}

void Send::append_to(std::string& out) const {
  params().layout.on_device() ? void(out += downloaded_) : append_bytes(out, params().layout);
}

void Send::note_offer(uint64_t id, std::shared_ptr<SharedWords> own,
                      std::shared_ptr<SharedWords> peers) {
  offer_ = id;
  own_words_ = std::move(own);
  peer_words_ = std::move(peers);
}

// Withdrawing an offer may copy the whole message, and a timer or a reactor may be doing so.
void Send::on_unpinned() {
  if (offer_ == 0 || outcome().ok() || !params().layout.on_device()) return become_done();
  run_on_staging_thread([self = shared_from_this()] { self->become_done(); });
}

bool Send::has_keys_for(const std::shared_ptr<Fabric>& fabric, Workers& workers) {
  if (Keys unasked = Keys::kUnasked; keys_state_.compare_exchange_strong(unasked, Keys::kAsked)) {
    workers.run([self = shared_from_this(), fabric] {
      if (Pin pin(self.get()); pin) {
        attempt([&] { self->keys_ = self->exported_.offer(self->params().layout, fabric); });
        self->keys_state_ = Keys::kMade;
      }
      attempt([&] { self->channel()->resume_sending(); });
    });
  }
  return keys_state_ == Keys::kMade;
}

void Send::settle() {
  if (offer_ != 0 && !outcome().ok()) {
    if (own_words_) ++own_words_->withdrawn;
    // Nothing shows a sender whether its memory is being read through a fabric.
    bool begun =
        streaming_ || !keys_.empty() || (peer_words_ && peer_words_->highest_pulled >= offer_);
    channel()->withdraw(offer_, begun ? channel()->copy_of(*this) : nullptr);
  }
  own_words_ = peer_words_ = nullptr;
  exported_.revoke();
  if (channel()) channel()->count(*this, PeerSeries::kSend, streaming_ ? nullptr : backend());
  MessageOp::settle();
}

Receive::Receive(std::shared_ptr<Channel> channel, std::shared_ptr<TagMatcher> matcher,
                 Params params, Mode mode, std::shared_ptr<Message> claimed)
    : MessageOp(std::move(channel), std::move(params)),
      matcher_(std::move(matcher)),
      mode_(mode),
      claimed_(std::move(claimed)),
      was_claimed_(claimed_ != nullptr) {}

void Receive::start() {
  if (params().ready) {
    matcher_->note_unready(shared_from_this());
    params().ready->when_done([self = shared_from_this()] {
      if (!self->ready()) self->finish(self->params().ready->outcome());
    });
  }
  starter_ = std::this_thread::get_id();
  match();
  starter_ = std::thread::id();
}

void Receive::match() {
  if (!was_claimed_) return matcher_->post(shared_from_this());
  std::shared_ptr<Message> message = std::move(claimed_);
  if (Status status = objection(*message); !status.ok()) finish(std::move(status));
  if (!take(message)) matcher_->deliver(message);
}

Status Receive::shortfall(const Message& message) const {
  uint64_t room = params().layout.nbytes();
  if (mode_ == Mode::kExactOrDrop &&
      (message.nbytes != room || message.note != type_note_of(params().layout))) {
    return {Code::kOutOfRange, "the message has " + std::to_string(message.nbytes) + " bytes of " +
                                   (message.note.empty() ? "uint8" : printable(message.note))};
  }
  if (message.nbytes <= room) return {};
  return {Code::kOutOfRange, "the message has " + std::to_string(message.nbytes) +
                                 " bytes and the buffer only " + std::to_string(room)};
}

Status Receive::objection(const Message& message) const {
  if (mode_ == Mode::kClaim) return {};
  if (message.form != 0 && !was_claimed_) {
    return {Code::kInvalid, "the next message holds many buffers or a tree, and not one buffer"};
  }
  if (message.nbytes < touched_) {
    return {Code::kCancelled,
            "a longer message was withdrawn after it had begun to arrive, and has changed the "
            "buffer past the end of the next one: receive again"};
  }
  if (mode_ != Mode::kFill) return {};
  Status status;
  if (message.form == 0) status = check_type_note(message.note, message.nbytes, params().layout);
  return status.ok() ? shortfall(message) : status;
}

bool Receive::take(const std::shared_ptr<Message>& message) {
  Pin pin(this);
  if (!pin) return false;
  message_ = message;
  Status fit = mode_ == Mode::kClaim ? Status{} : shortfall(*message);
  if (fit.ok()) params().layout.note_written({0, message->nbytes});
  if (mode_ == Mode::kClaim) {
    finish({});
  } else if (!fit.ok()) {
    if (!finish(std::move(fit))) return true;
    message_.reset();
    if (auto origin = message->origin.lock(); origin && message->offer)
      origin->drop(message->offer);
  } else if (ready()) {
    land();
  } else {
    // The receive keeps its message meanwhile, so that later receives get the later messages.
    params().ready->when_done([self = shared_from_this()] {
      if (Pin pin(self.get()); pin && self->ready()) self->land();
    });
  }
  return true;
}

void Receive::land() {
  std::shared_ptr<Message> message = message_;
  if (message->offer == 0) {
    // Any thread but the caller's may be a reactor, or hold a connection's lock.
    if (!params().layout.on_device() || starter_ == std::this_thread::get_id())
      return copy_in(*message);
    start_staging(shared_from_this(), [this, message] { copy_in(*message); });
  } else if (auto origin = message->origin.lock()) {
    origin->fetch(message, shared_from_this());
  } else {
    message->gone = true;
    finish({Code::kPeerLost, "the sender of the message has gone"});
  }
}

void Receive::copy_in(Message& message) {
  Status copied = attempt([&] { copy_head(params().layout, message.layout(), message.nbytes); });
  if (finish(std::move(copied)) && outcome().ok()) message.release_charge();
}

void Receive::match_again() {
  Pin pin(this);
  if (!pin) return;
  message_.reset();
  was_claimed_ ? void(finish(withdrawn())) : matcher_->post(shared_from_this());
}

void Receive::settle() {
  auto counter = channel() || !message_ ? channel() : message_->origin.lock();
  // A claim is only the first half of a receive.
  if (counter && !(mode_ == Mode::kClaim && outcome().ok()))
    counter->count(*this, PeerSeries::kRecv, backend());
  if (!outcome().ok()) {
    matcher_->forget(*this);
    if (std::shared_ptr<Message> message = std::move(message_)) {
      auto origin = message->offer ? message->origin.lock() : nullptr;
      if (origin) origin->pause(message->offer, shared_from_this());
      matcher_->deliver(std::move(message));
    }
  }
  MessageOp::settle();
}

void Receive::give_back(const Layout& filled) {
  if (mode_ == Mode::kClaim || message_->offer == 0) return matcher_->deliver(message_);
  // The sender has been told that it is done, so the destination holds the only copy.
  std::shared_ptr<Message> held = message_->with_room();
  copy_head(held->layout(), filled, held->nbytes);
  matcher_->deliver(std::move(held));
}

}  // namespace ferry

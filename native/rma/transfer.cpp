#include "rma/transfer.hpp"

#include "device/user_streams.hpp"

namespace ferry {
namespace {

constexpr uint64_t kBulkBytes = 4 * MiB;
constexpr uint64_t kMinPieceBytes = 512 * KiB;
constexpr uint64_t kMaxPieceBytes = 4 * MiB;
// The owner's threads synchronise after each piece of a pull, so pulls use larger pieces.
constexpr uint64_t kPullPieceBytes = 64 * MiB;
constexpr uint64_t kDevicePullPieceBytes = 1024 * MiB;

// With several paths, even a transfer of this size is spread, in at least so many pieces.
constexpr uint64_t kSpreadBytes = 256 * KiB;
constexpr uint64_t kSpreadPieces = 16;
// A pull through a fabric shows no progress until its piece has landed.
constexpr uint64_t kFabricPullPieceBytes = 32 * MiB;

std::atomic<uint64_t> last_pull_number{0};

}  // namespace

Transfer::Transfer(std::shared_ptr<Remote> remote, std::optional<TransferRequest> request,
                   Options options)
    : RemoteOp(remote->peer(), options.timeout),
      remote_(std::move(remote)),
      request_(std::move(request)),
      options_(std::move(options)) {}

void Transfer::start() {
  auto require_no_failure = [this] {
    Status failure = request_ ? Status{} : remote_->failures()->take();
    if (!failure.ok()) throw Error(std::move(failure));
  };
  require_no_failure();
  Remote::Path path = remote_->read_path();
  bool writes = request_ && request_->direction == Direction::kWrite;
  if (writes && !remote_->listing().writable) {
    throw Error(Code::kDenied,
                "the region is read-only: its owner must register it with writable=True");
  }
  if (options_.notification && options_.notification->size() > kMaxNotificationBytes) {
    throw Error(Code::kInvalid, "a notification holds at most 64 KiB, and this one has " +
                                    std::to_string(options_.notification->size()) + " bytes");
  }
  if (request_) {
    remote_->check_blocks(request_->direction, request_->local, request_->plan.blocks());
    request_->note_written();
    writes ? choose_write_transport() : void(transport_ = path.transport);
    // Only the owner can tell whether a read of nothing is allowed.
    if (path.import && nbytes() == 0) transport_ = peer_->transport();
  }

  if (!options_.blocking && (writes || !request_)) {
    report_failure_to(remote_->failures());
    report()->notifies = options_.notification.has_value();
  }
  ++peer_->context().pending_transfers;
  std::vector<std::shared_ptr<Transfer>> earlier;
  Status started = attempt([&] {
    earlier = remote_->track(self(), !request_);
    // A write may have failed just before it would have been among the earlier ones.
    require_no_failure();
    if (!request_) return follow(earlier);
    Peer::Turn turn = writes ? peer_->take_write_turn(options_.ready != nullptr) : Peer::Turn{};
    if (options_.ready || turn.own) return move_data_later(std::move(path), turn);
    move_data(std::move(path), options_.blocking ? Peer::Start::kByCaller : Peer::Start::kNow);
  });
  if (!started.ok()) finish(std::move(started));
}

void Transfer::move_data(Remote::Path path, Peer::Start start) {
  if (request_->direction == Direction::kWrite || !pulled())
    return peer_->submit(self(), data_route(), start);
  path.import ? read_through(path) : copy_from(std::move(path.source));
}

void Transfer::move_data_later(Remote::Path path, Peer::Turn turn) {
  options_.blocking = false;
  awaits_turn_ = turn.previous != nullptr;
  peer_->watch(self());
  auto move = [self = self(), path, own = turn.own] {
    self->awaits_turn_ = false;
    Status status = self->options_.ready ? self->options_.ready->outcome() : Status{};
    if (status.ok() && !self->closed()) {
      status = attempt([&] { self->move_data(path, Peer::Start::kByReactor); });
    }
    if (!status.ok()) self->finish(std::move(status));
    if (own) own->finish({});
  };
  auto move_when_ready = [ready = options_.ready, move] {
    ready ? ready->when_done(move) : move();
  };
  turn.previous ? turn.previous->when_done(move_when_ready) : move_when_ready();
}

Reasons Transfer::passed_over() const {
  Reasons reasons = refusals_;
  if (request_ && request_->direction == Direction::kRead) reasons.merge(remote_->passed_over());
  return reasons;
}

const char* Transfer::why_stalled() const {
  bool waits = options_.ready && !options_.ready->done();
  if (!waits && awaits_turn_) return "an earlier write to this owner still waits for its stream";
  return waits ? kStreamIsBusy : RemoteOp::why_stalled();
}

void Transfer::follow(const std::vector<std::shared_ptr<Transfer>>& earlier) {
  stage_ = Stage::kNotify;
  if (!peer_->watch(self())) return;
  waiting_for_ = earlier.size() + 1;
  for (const auto& transfer : earlier) {
    transfer->when_done([self = self(), transfer] {
      const Status& outcome = transfer->outcome();
      if (!outcome.ok()) {
        std::string preface = "not sent, since an earlier transfer failed: ";
        std::string cause = (outcome.cause.starts_with(preface) ? "" : preface) + outcome.cause;
        if (Pin pin(self.get()); pin && self->finish({outcome.code, cause})) transfer->mark_seen();
      } else if (--self->waiting_for_ == 0) {
        self->peer_->submit(self, {}, Peer::Start::kByReactor);
      }
    });
  }
  if (--waiting_for_ > 0) return;
  peer_->submit(self(), {}, options_.blocking ? Peer::Start::kByCaller : Peer::Start::kNow);
}

void Transfer::copy_from(std::shared_ptr<const CopySource> source) {
  timings_.begin();
  // The source is null only when `check_source` fails.
  if (Status status = remote_->check_source(); !status.ok()) throw Error(std::move(status));
  auto copy = std::make_shared<ParallelCopy>(
      ParallelCopy::Params{
          .to = &request_->local,
          .from = std::move(source),
          .plan = &request_->plan,
          .stores = ParallelCopy::stores_for(nbytes()),
          .gate = this,
          .check_source =
              [this] {
                peer_->note_progress();
                return remote_->check_source();
              },
          .on_end = [self = self()](Status outcome) { self->copy_ended(std::move(outcome)); }},
      peer_->context().workers);
  if (!options_.blocking) return copy->start();
  inline_copy_ = copy;
  copy->start_inline();
}

void Transfer::read_through(const Remote::Path& path) {
  timings_.begin();
  if (options_.blocking) fabric_ = path.fabric;
  if (!peer_->watch(self())) return;
  path.import->start(
      {.to = &request_->local,
       .plan = &request_->plan,
       .gate = this,
       .on_progress = [this] { peer_->note_progress(); },
       .on_end = [self = self()](Status outcome) { self->copy_ended(std::move(outcome)); }});
}

void Transfer::copy_ended(Status outcome) {
  if (outcome.ok()) return data_landed();
  Pin pin(this);
  if (!pin) return;
  if (outcome.code != Code::kPathRefused ||
      (peer_->local() && !remote_->give_up(transport_, outcome.cause))) {
    finish(std::move(outcome));
    return;
  }
  // A fabric may work again for the next read. If the region has closed, the owner now says so.
  if (!peer_->local()) {
    refusals_[transport_] = outcome.cause;
    remote_->follow_fabric();
  }
  transport_ = peer_->transport();
  request_->plan.rewind();
  peer_->submit(self(), data_route(), Peer::Start::kByReactor);
}

void Transfer::progress(Instant deadline) {
  if (inline_copy_) {
    inline_copy_->run_inline(*this, deadline);
  } else if (fabric_) {
    fabric_->poll(*this, deadline);
  } else if (options_.blocking || !pulled()) {
    RemoteOp::progress(deadline);
  }
}

void Transfer::choose_write_transport() {
  const Layout& local = request_->local;
  offer_.reset();
  // An owner with no device memory is not made to start a driver.
  if (peer_->local() && ExportedMemory::pays(local, nbytes(), request_->plan.block_count()) &&
      (!local.on_device() || remote_->listing().on_device)) {
    TransportSet allowed = remote_->pull_backends();
    for (const auto& [refused, _] : refusals_) allowed.remove(refused->bit);
    offer_ = exported_.offer(local, allowed);
  }
  if (nbytes() >= Fabric::kMinExportedBytes && refusals_.empty()) {
    if (std::shared_ptr<Fabric> fabric = peer_->fabric()) offer_to(fabric);
  }
  transport_ = offer_ ? offer_->transport : peer_->transport();
}

// The owner gets keys for the blocks that are written, and not for what lies between them.
void Transfer::offer_to(const std::shared_ptr<Fabric>& fabric) {
  Status offered = attempt([&] {
    Layout source;
    for (const Plan::Block& block : request_->plan.blocks()) {
      Extent extent{block.from, block.length};
      Cursor cursor(request_->local, {&extent, 1});
      for (uint64_t end = source.nbytes() + block.length; source.nbytes() < end;)
        source.append(cursor.take_span(end - source.nbytes()));
    }
    offer_ = {fabric->transport(), exported_.offer(source, fabric)};
  });
  if (!offered.ok())
    refusals_[fabric->transport()] = "the bytes are staged, since " + offered.cause;
}

bool Transfer::spreads() const {
  return peer_->has_several_paths() && nbytes() >= kSpreadBytes &&
         peer_->target().stream->reach == StreamType::Reach::kAddress;
}

RemoteOp::Route Transfer::data_route() const {
  return {.bulk = options_.bulk || spreads() || nbytes() >= peer_->target().stream->bulk_bytes,
          .write = request_->direction == Direction::kWrite,
          .alone = pulled()};
}

bool Transfer::next(InFlightRequest& sent, bool on_bulk_connection) {
  timings_.begin();
  sent.request.region = remote_->key();
  if (stage_ == Stage::kData) {
    next_data_request(sent, on_bulk_connection);
    return !request_->plan.exhausted();
  }
  sent.request.op = Op::kNotify;
  sent.body = *options_.notification;
  return false;
}

void Transfer::next_data_request(InFlightRequest& sent, bool on_bulk_connection) {
  uint64_t limit =
      nbytes() < kBulkBytes ? kBulkBytes : std::clamp(nbytes() / 8, kMinPieceBytes, kMaxPieceBytes);
  if (spreads()) limit = std::min({limit, sent.most_bytes, nbytes() / kSpreadPieces});
  if (pulled()) limit = request_->local.on_device() ? kDevicePullPieceBytes : kPullPieceBytes;
  if (pulled() && !peer_->local()) limit = kFabricPullPieceBytes;
  Piece piece;
  request_->plan.next_chunk(piece, limit, kMaxRequestBlocks);
  sent.nbytes = piece.nbytes;
  if (pulled()) return list_source(sent, piece);

  bool reads = request_->direction == Direction::kRead;
  sent.request.op = reads ? Op::kRead : Op::kWrite;
  sent.request.flags = on_bulk_connection ? Request::kLarge : 0;
  sent.request.argument = piece.nbytes;
  Encoder(sent.body).put_rest<Extent>(reads ? piece.from : piece.to);
  sent.layout = &request_->local;
  sent.extents = std::move(reads ? piece.to : piece.from);
}

void Transfer::list_source(InFlightRequest& sent, const Piece& piece) {
  sent.request.op = Op::kPull;
  Encoder body(sent.body);
  body.put_list<Extent>(piece.to);
  sent.body += offer_->descriptor;
  if (!peer_->local()) {
    sent.request.argument = std::exchange(listed_bytes_, listed_bytes_ + piece.nbytes);
    return;
  }
  if (pull_number_ == 0) pull_number_ = ++last_pull_number;
  peer_->owner().own_words->wanted_pull.store(pull_number_);
  sent.request.argument = pull_number_;
  if (ParallelCopy::stores_for(nbytes()) == Stores::kStreaming)
    sent.request.flags = Request::kLarge;
  sent.segments = offer_->segments;
  Cursor cursor(request_->local, piece.from);
  for (uint64_t left = piece.nbytes; left > 0;) {
    Span span = cursor.take_span(left);
    left -= span.nbytes;
    encode_span(body, span);
  }
}

void Transfer::on_response(Response& response) {
  if (response.status.code != Code::kPathRefused || stage_ != Stage::kData || !pulled())
    return RemoteOp::on_response(response);
  if (!std::exchange(pull_refused_, true)) {
    log(Level::kInfo, "a write to " + peer_->target().name + " cannot use " + transport()->name +
                          ": " + response.status.cause);
  }
  if (response.flags & Reply::kLasting) remote_->note_pull_refused(transport_);
  if (Pin pin(this); pin) refusals_[transport_] = response.status.cause;
}

void Transfer::on_last_response() {
  if (!std::exchange(pull_refused_, false)) return data_landed();
  Pin pin(this);
  if (!pin) return;
  choose_write_transport();
  request_->plan.rewind();
  peer_->resubmit(self(), data_route());
}

Status Transfer::confirm() const {
  return request_ && stage_ == Stage::kData ? request_->local.check_in_place() : Status{};
}

void Transfer::data_landed() {
  if (!options_.notification || stage_ == Stage::kNotify) return void(finish({}));
  Pin pin(this);
  if (!pin) return;
  Status status = confirm();
  // Writes land in order, so the owner may take this notification for the earlier ones too.
  if (status.ok() && request_->direction == Direction::kWrite)
    status = remote_->failures()->take(UnseenFailures::Scope::kWithoutNotification);
  if (!status.ok()) return void(finish(std::move(status)));
  stage_ = Stage::kNotify;
  peer_->submit(self(), {}, Peer::Start::kByReactor);
}

void Transfer::settle() {
  // Settle the base first: that takes the `Peer`'s lock, after which `next` is not called again.
  RemoteOp::settle();
  if (uint64_t number = pull_number_)
    peer_->owner().own_words->wanted_pull.compare_exchange_strong(number, 0);
  offer_.reset();
  exported_.revoke();
  if (options_.ready) options_.ready->finish({Code::kCancelled, "its transfer has ended"});
  auto kind = !request_                                 ? PeerSeries::kNotify
              : request_->direction == Direction::kRead ? PeerSeries::kRead
                                                        : PeerSeries::kWrite;
  peer_->count(kind, transport_, outcome().code, nbytes(), timings_.end());
  --peer_->context().pending_transfers;
  remote_->untrack(*this, !request_ && !outcome().ok());
}

}  // namespace ferry

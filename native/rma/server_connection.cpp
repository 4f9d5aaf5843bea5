#include "rma/server_connection.hpp"

#include "rma/server.hpp"

namespace ferry {

ServerConnection::ServerConnection(std::unique_ptr<Stream> stream, std::shared_ptr<Server> server)
    : Connection(std::move(stream), server->context()),
      server_(std::move(server)),
      context_(server_->context()),
      coroutine_(serve()) {}

void ServerConnection::advance(bool) {
  coroutine_.step();
  wire().flush();
}

void ServerConnection::on_closing(const Status& why) {
  coroutine_ = {};
  remove_note();
  // A device may have yet to take what has been received for it.
  if (request_.op == Op::kWrite && payload_.gate && payload_.fate == Payload::kIntact &&
      !region_->layout().on_device())
    served_->landed_bytes = request_.argument - payload_.left;
  if (region_ && !watch_ends_ && why.code == Code::kPeerLost) {
    refusal_ = why;
    count_request();
    log(Level::kWarning,
        "lost the peer " + handshake().peer_address() + " during a request: " + why.cause);
  }
  if (request_.op == Op::kWrite && payload_.copying) server_->note_late_copy(payload_.copying);
  region_.reset();
  payload_ = {};
  count_local_reads();
  std::unique_lock lock(reads_mutex_);
  peer_words_.reset();
  lock.unlock();
  if (why.code == Code::kOwnerGone && between_frames_) refuse(why);
  wire().begin_turn();
  wire().flush();
}

void ServerConnection::on_closed(const Status&) { server_->forget(*this); }

Token ServerConnection::find_secret(const Hello& hello, bool trusted) {
  if (hello.purpose != Purpose::kTransfers)
    throw Error(Code::kStale, "this is an engine's own port, and not one of its listeners");
  if (hello.owner == Token{} ? !server_->regions().publishing() : hello.owner != server_->id())
    throw wrong_owner(hello);
  if (hello.credential == Credential::kLink)
    return (link_ = server_->find_link(hello.credential_id))->secret;
  if (hello.credential == Credential::kNone || trusted) return {};
  return server_->regions().find(hello.credential_id)->key().secret;
}

Coroutine ServerConnection::admit() {
  Coroutine challenge =
      handshake().challenge(std::bind_front(&ServerConnection::find_secret, this));
  while (!challenge.step()) co_await Pause{};
  server_->admit(*this, handshake().hello());
  for (const auto& copy : server_->late_copies()) {
    copy->when_done([self = self()] { self->notify(); });
    while (!copy->done()) co_await Pause{};
  }
  if (link_) link_->add(handshake().hello(), self(), served_);
  Welcome welcome{.link_id = link_ ? link_->id : server_->new_link_id(), .owner = server_->id()};
  welcome.trusted = handshake().peer().process.same_user &&
                    same_host()->send_descriptor(server_->regions().table().memfd());
  welcomed_ = uptime();
  for (Coroutine answer = handshake().answer(welcome); !answer.step();) co_await Pause{};
  if (!link_ && !same_host()) {
    link_ = std::make_shared<Link>(welcome.link_id, handshake().keys().link_secret());
    link_->add(handshake().hello(), self(), served_);
    server_->add_link(link_);
  }
  establish();
  series_.emplace(context_.metrics, handshake().peer_address());
  std::lock_guard lock(reads_mutex_);
  if (welcome.trusted) peer_words_ = same_host()->peer_words();
}

void ServerConnection::count_local_reads() {
  std::lock_guard lock(reads_mutex_);
  for (const CopyBackend* backend : copy_backends()) {
    if (!peer_words_) break;
    const SharedWords::Reads& reads = peer_words_->reads[backend->info.bit];
    std::array<uint64_t, 2> totals{reads.count, reads.nbytes};
    auto before = std::exchange(counted_reads_[&backend->info], totals);
    if (totals != before)
      series_->of(PeerSeries::kServeRead, &backend->info)
          .count(totals[0] - before[0], totals[1] - before[1]);
  }
}

void ServerConnection::count_request() {
  Op op = request_.op;
  auto kind = op == Op::kRead ? PeerSeries::kServeRead
              : is_write(op)  ? PeerSeries::kServeWrite
                              : PeerSeries::kServeRequest;
  series_->of(kind, transport_).record(refusal_.code, nbytes_, now() - started_);
  if (refusal_.code == Code::kDenied || refusal_.code == Code::kStale) {
    log(refusal_.code == Code::kDenied ? Level::kWarning : Level::kInfo,
        "refused a request of " + handshake().peer_address() + ": " + refusal_.cause);
  }
}

Coroutine ServerConnection::serve() {
  for (Coroutine admission = admit(); !admission.step();) co_await Pause{};

  while (true) {
    between_frames_ = true;
    if (!wire().has_input()) wire().flush();
    while (wire().congested() && !wire().flush()) co_await Pause{};
    while (!wire().read(request_)) co_await Pause{};
    uint64_t longest = peer_memory()->trusted() ? kMaxLongBody
                       : fabric()               ? kMaxFabricBody
                                                : kMaxRequestBody + SessionKeys::kSealBytes;
    if (request_.body_bytes > longest) throw_malformed("a request is too long");
    body_.clear();
    while (!wire().read(body_, request_.body_bytes)) co_await Pause{};

    // A refused write's payload must still be taken off the stream.
    payload_ = {};
    if (request_.op == Op::kWrite) payload_.left = request_.argument;
    lingers_ = same_host() || !(request_.flags & Request::kLarge);
    started_ = now();
    transport_ = &wire().stream().type().info;
    nbytes_ = 0;
    refusal_ = {};
    expiry_ = {};
    Status accepted = attempt([this] { handle(); });
    if (request_.op == Op::kWrite) {
      while (!wire().read(payload_)) co_await Pause{};
    }
    if (!accepted.ok()) {
      background_.reset();
      is_write(request_.op) ? report_write(accepted) : refuse(accepted);
    } else if (background_) {
      while (!background_->done()) co_await Pause{};
      report_background();
    } else if (request_.op == Op::kRead) {
      between_frames_ = false;
      reply();
      while (!wire().write(payload_)) co_await Pause{};
      if (payload_.cut_short) refuse(outcome_of_payload());
    } else if (request_.op == Op::kWrite) {
      report_write(outcome_of_payload());
    } else if (request_.op == Op::kWatch) {
      // A further request ends the wait too, since it could not be answered before this one.
      while (region_->board().sequence() == request_.argument && !region_->closed() &&
             now() < *watch_ends_ && !wire().poll_input()) {
        co_await Pause{};
      }
      watch_ends_.reset();
      started_ = now();
      region_->closed() ? refuse(region_closed()) : reply_with_board();
    }
    count_request();
    served_->note_answer(refusal_.ok());
    region_.reset();
    payload_ = {};
  }
}

void ServerConnection::find_region() {
  std::shared_ptr<Region> region = server_->regions().find(request_.region.id);
  if (!same_secret(handshake().keys().token_for(region->key().secret), request_.region.secret))
    throw Error(Code::kDenied, "the ticket's secret is wrong");
  region_ = std::move(region);
}

void ServerConnection::handle() {
  if (request_.flags & Request::kWithSegments) receive_segments();
  if (request_.op == Op::kFence) return fence();
  if (is_write(request_.op)) set_expiry();
  if (request_.op != Op::kLookUp) {
    find_region();
  } else if (!handshake().proved_key()) {
    throw Error(Code::kDenied, "only a peer that has proved the key can look a region up");
  }
  if (!moves_data(request_.op))
    handshake().keys().unseal(sealing_secret(), SessionKeys::Body::kRequest, body_);
  if (request_.op == Op::kLookUp) {
    Regions& regions = server_->regions();
    Regions::Published found =
        body_.empty() ? regions.look_up(request_.argument) : regions.look_up(body_);
    return reply(0, std::string(bytes_of(found)) + server_->addresses());
  }
  switch (request_.op) {
    case Op::kOpen:
      return open_region();
    case Op::kRead:
    case Op::kWrite:
      return prepare_payload();
    case Op::kPull:
      return pull();
    case Op::kNotify:
      if (body_.size() > kMaxNotificationBytes)
        throw Error(Code::kInvalid, "a notification holds at most 64 KiB");
      if (!server_->notifications().put({request_.region.id, handshake().peer_address(), body_},
                                        body_.size())) {
        throw Error(Code::kUnavailable,
                    "the owner's notification queue is full: it must call notifications()");
      }
      return reply();
    case Op::kWatch:
      watch_ends_ = now() + std::chrono::milliseconds(Decoder(body_).get<uint32_t>());
      return region_->board().watch(self());
    case Op::kLeaveNote:
      leave_note();
      return reply_with_board();
    case Op::kListNotes:
      return reply(0, Board::encode(region_->board().notes()));
    case Op::kLease:
      return lease();
    default:
      throw Error(Code::kUnavailable, "the owner does not know this request");
  }
}

void ServerConnection::fence() {
  if (!link_) throw Error(Code::kInvalid, "a local connection has no others");
  auto [connection, served] = link_->find(request_.argument);
  if (connection.get() == this) throw Error(Code::kInvalid, "a connection cannot fence itself");
  // Closing waits for the other connection's lock, so it could wait for a fence of this one.
  auto end = go_to_background();
  context_.workers.run([end, work = background_, server = server_, connection, served] {
    if (connection) connection->close({Code::kPeerLost, "its path has failed"});
    for (const auto& copy : server->late_copies()) copy->wait();
    work->reply = bytes_of(*served);
    end({});
  });
}

void ServerConnection::on_tidy() {
  count_local_reads();
  if (watch_ends_ && now() >= *watch_ends_) notify();
}

void ServerConnection::reply_with_board() {
  if (region_->board().sequence() == request_.argument) return reply(request_.argument);
  auto [sequence, description] = region_->board().read();
  reply(sequence, description);
}

// A connection has one note at most, which bounds what a peer can make us keep.
void ServerConnection::leave_note() {
  if (noted_.lock() != region_) remove_note();
  region_->board().leave_note(*this, body_);
  noted_ = region_;
}

void ServerConnection::remove_note() {
  if (auto region = std::exchange(noted_, {}).lock()) region->board().leave_note(*this, {});
}

void ServerConnection::lease() {
  if (!peer_memory()->trusted()) throw Error(Code::kDenied, "only a local peer can lease memory");
  // The owner counts the leases once it has closed the region, which waits for this pin.
  Gate::Pin pin(region_.get());
  if (!pin) throw Error(region_closed());
  region_->board().leases += request_.argument ? 1 : -1;
  reply();
}

uint64_t ServerConnection::check_access(Direction direction) const {
  if (direction == Direction::kWrite && !region_->writable()) {
    throw Error(Code::kDenied, "the region is read-only");
  }
  if (extents_.size() > kMaxRequestBlocks)
    throw Error(Code::kInvalid, "a request lists at most 4096 blocks");
  uint64_t size = region_->layout().nbytes(), total = 0;
  for (const Extent& extent : extents_) {
    if (extent.offset > size || extent.length > size - extent.offset ||
        __builtin_add_overflow(total, extent.length, &total)) {
      throw Error(Code::kOutOfRange, "a range lies outside the region");
    }
  }
  return total;
}

void ServerConnection::prepare_payload() {
  bool reads = request_.op == Op::kRead;
  // A local stream takes the small writes of every copy back end.
  if ((reads || !same_host()) &&
      !context_.settings.transports.has(wire().stream().type().info.bit)) {
    throw Error(Code::kUnavailable, "the owner does not allow this transport");
  }
  Decoder(body_).get_rest(extents_);
  if (check_access(reads ? Direction::kRead : Direction::kWrite) != request_.argument) {
    throw Error(Code::kInvalid, "the ranges do not add up to the payload");
  }
  if (!reads) region_->note_written(extents_);
  payload_.gate = region_;
  payload_.expiry = expiry_;
  payload_.may_pad = reads;
  payload_.cursor = Cursor(region_->layout(), extents_);
  payload_.left = nbytes_ = request_.argument;
}

Status ServerConnection::outcome_of_payload() const {
  if (payload_.fate == Payload::kWithdrawn) return region_closed();
  if (payload_.fate == Payload::kUnmapped) return payload_.failure;
  return payload_.cut_short ? Status{Code::kCancelled, "the writer has cancelled"} : Status{};
}

void ServerConnection::set_expiry() {
  if (request_.flags & Request::kResumes) writes_expired_ = false;
  uint64_t expires = writes_expired_ ? 0 : std::min<uint64_t>(request_.expires, kForever.count());
  expiry_.at = welcomed_ + Duration(expires);
  expiry_.check();
}

void ServerConnection::report_write(const Status& outcome, uint16_t flags) {
  uint64_t clock = (uptime() - welcomed_).count();
  if (outcome.ok()) return reply(clock);
  if (!expiry_.passed()) return refuse(outcome, flags);
  writes_expired_ = true;
  refuse({Code::kTimeout, "the write has expired"}, Reply::kExpired, clock);
}

std::function<void(Status)> ServerConnection::go_to_background() {
  background_ = std::make_shared<Background>();
  return [work = background_, self = self()](Status outcome) {
    work->finish(std::move(outcome));
    self->notify();
  };
}

void ServerConnection::report_background() {
  std::shared_ptr<Background> work = std::exchange(background_, nullptr);
  if (request_.op == Op::kPull) return report_pull(work->outcome());
  Status sent = work->outcome().ok() ? attempt([&] { reply(0, work->reply); }) : work->outcome();
  if (!sent.ok()) refuse(sent);
}

void ServerConnection::open_region() {
  if (fabric()) {
    auto end = go_to_background();
    return context_.workers.run([end, work = background_, region = region_, fabric = fabric()] {
      end(attempt([&] { work->reply = region->listing(fabric).encode(); }));
    });
  }
  TransportSet wanted{peer_memory()->exportable().bits & static_cast<uint32_t>(request_.argument)};
  std::vector<std::shared_ptr<Segment>> segments;
  std::string listing = region_->listing(wanted, segments).encode();
  if (request_.flags & Request::kRetry) forget_passed_segments();
  pass_segments(segments);
  reply(0, listing);
}

Plan ServerConnection::plan_of_pull(uint64_t from) const {
  Plan plan;
  plan.reserve(extents_.size());
  for (const Extent& to : extents_)
    plan.add({std::exchange(from, from + to.length), to.offset, to.length});
  return plan;
}

void ServerConnection::pull_through_fabric(std::string_view descriptor) {
  transport_ = fabric()->transport();
  std::shared_ptr<FabricImport> source = fabric()->import_memory(descriptor);
  uint64_t from = request_.argument;
  if (nbytes_ == 0 || from > source->nbytes() || nbytes_ > source->nbytes() - from)
    throw Error(Code::kInvalid, "the ranges lie outside the source");
  auto plan = std::make_shared<Plan>(plan_of_pull(from));
  source->start({.to = &region_->layout(),
                 .plan = plan.get(),
                 .gate = region_.get(),
                 .expiry = expiry_,
                 .on_progress = [] {},
                 .on_end =
                     [end = go_to_background(), plan, region = region_](Status outcome) {
                       end(!outcome.ok() && region->closed() ? region_closed() : outcome);
                     }});
}

// The owner does a write by reading the writer's memory.
void ServerConnection::pull() {
  if (!peer_memory()->trusted() && !fabric())
    throw Error(Code::kPathRefused, "the writer is another user");
  Decoder body(body_);
  body.get_list(extents_);
  nbytes_ = check_access(Direction::kWrite);
  region_->note_written(extents_);
  if (fabric()) return pull_through_fabric(body.rest());
  std::shared_ptr<SharedWords> words = same_host()->peer_words();
  SourceGuard wanted{&words->wanted_pull, request_.argument};
  auto still_wanted = [wanted] {
    return wanted.holds() ? Status{} : Status{Code::kCancelled, "the writer has cancelled"};
  };
  if (Status status = still_wanted(); !status.ok()) throw Error(std::move(status));

  transport_ = &PeerMemory::backend_of(body.rest()).info;
  Stores stores = request_.flags & Request::kLarge ? Stores::kStreaming : Stores::kCached;
  // It owns all that it uses, since the connection may close while it runs.
  auto copy = [writer = peer_memory(), memory = std::string(body.rest()), region = region_, words,
               plan = plan_of_pull(0), stores, still_wanted, wanted, expiry = expiry_,
               &workers = context_.workers]() mutable {
    auto source = writer->import(memory, region->layout().device());
    if (source->layout.nbytes() != plan.nbytes())
      throw Error(Code::kInvalid, "the source and the ranges differ in size");
    Status copied = ParallelCopy::run({.to = &region->layout(),
                                       .from = std::move(source),
                                       .plan = &plan,
                                       .stores = stores,
                                       .gate = region.get(),
                                       .check_source = still_wanted,
                                       .guard = wanted,
                                       .expiry = expiry},
                                      workers);
    if (!copied.ok()) throw Error(region->closed() ? region_closed() : copied);
  };
  if (!region_->layout().on_device()) return report_pull(attempt(copy));
  context_.workers.run(
      [copy = std::move(copy), end = go_to_background()]() mutable { end(attempt(copy)); });
}

void ServerConnection::report_pull(const Status& status) {
  bool lasting = status.code == Code::kPathRefused && !fabric() &&
                 !peer_memory()->why_not_usable(*copy_backend_with(transport_->bit)).empty();
  report_write(status, lasting ? Reply::kLasting : 0);
  wire().flush();
  wire().end_turn();
}

void ServerConnection::reply(uint64_t value, std::string_view text) {
  std::string body(text);
  handshake().keys().seal(sealing_secret(), SessionKeys::Body::kReply, body);
  if (body.size() > kMaxLongBody)
    throw Error(Code::kUnavailable, "describing the region takes more than 256 MiB");
  wire().queue(bytes_of(Reply{Code::kOk, 0, static_cast<uint32_t>(body.size()), value}));
  wire().queue(body);
}

void ServerConnection::refuse(const Status& why, uint16_t flags, uint64_t value) {
  refusal_ = why;
  wire().queue(bytes_of(Reply{why.code, flags, static_cast<uint32_t>(why.cause.size()), value}));
  wire().queue(why.cause);
}

}  // namespace ferry

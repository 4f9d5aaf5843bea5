#include "engine/session.hpp"

#include "engine/pull.hpp"
#include "engine/server.hpp"

namespace ferry {

Session::Session(std::unique_ptr<Stream> stream, std::shared_ptr<Context> context,
                 std::shared_ptr<Server> server)
    : Connection(std::move(stream), context->next_reactor()),
      context_(std::move(context)),
      server_(std::move(server)),
      trusted_(ring() != nullptr && ring()->peer().same_user),
      handshake_(wire(), context_->settings.key),
      routine_(serve()) {}

void Session::advance(bool) {
  routine_.step();
  wire().flush();
}

void Session::on_tidy() {
  if (!admitted_ && now() - opened_ > kHandshakeTime) {
    throw Error(Code::kTimeout, "the handshake took too long");
  }
  imports_.sweep();
  device_imports_.age();
}

void Session::on_closing(const Status& why) {
  routine_ = {};
  region_.reset();
  imports_.clear();
  device_imports_.clear();
  if (why.code == Code::kOwnerGone && between_frames_) refuse(why);
  wire().begin_turn();
  wire().flush();
}

void Session::on_closed(const Status&) { server_->forget(*this); }

void Session::admit() {
  const Hello& hello = handshake_.hello();
  Welcome welcome{};
  bool expected = hello.owner == Token{} ? context_->regions.publishing()
                                         : same_secret(hello.owner, context_->id);
  if (!expected || hello.purpose != Purpose::kTransfers) {
    welcome.code = Code::kStale;
    handshake_.answer(welcome);
    throw Error(Code::kStale, "the peer expects another owner");
  }
  server_->admit(*this, hello.link, hello.epoch);
  welcome.transports = context_->settings.transports;
  welcome.owner = context_->id;
  welcome.trusted = trusted_ && ring()->send_descriptor(context_->regions.table().memfd());
  if (trusted_) welcome.probe = reinterpret_cast<uintptr_t>(&context_->id);
  handshake_.answer(welcome);
  admitted_ = true;
}

Routine Session::serve() {
  for (Routine challenge = handshake_.challenge(); !challenge.step();) co_await Pause{};
  admit();

  while (true) {
    between_frames_ = true;
    if (!wire().has_input()) wire().flush();
    while (wire().congested() && !wire().flush()) co_await Pause{};
    while (!wire().read(request_)) co_await Pause{};
    if (request_.body_bytes > (trusted_ ? kMaxLongBody : kMaxRequestBody)) {
      throw_malformed("a request is too long");
    }
    body_.clear();
    while (!wire().read(body_, request_.body_bytes)) co_await Pause{};

    // A refused write's payload must still be taken off the stream.
    payload_ = {};
    if (request_.op == Op::kWrite) payload_.left = request_.argument;
    lingers_ = ring() != nullptr || !(request_.flags & Request::kLarge);
    Status accepted = attempt([this] { handle(); });
    if (request_.op == Op::kWrite) {
      while (!wire().read(payload_)) co_await Pause{};
    }
    if (!accepted.ok()) {
      refuse(accepted);
    } else if (request_.op == Op::kRead) {
      between_frames_ = false;
      reply();
      while (!wire().write(payload_)) co_await Pause{};
      if (payload_.cut_short) report_payload();
    } else if (request_.op == Op::kWrite) {
      report_payload();
    }
    region_.reset();
  }
}

void Session::handle() {
  if (request_.op == Op::kOffer) return accept_offer();
  if (request_.op == Op::kLookUp) {
    return reply(0, bytes_of(context_->regions.look_up(request_.argument)));
  }
  region_ = context_->regions.find(request_.region);
  Versions& versions = region_->versions();
  switch (request_.op) {
    case Op::kOpen:
      return reply(0, region_->listing(trusted_).encode());
    case Op::kMap:
      return map_segment();
    case Op::kRead:
    case Op::kWrite:
      return prepare_payload();
    case Op::kPull:
      return pull();
    case Op::kNotify:
      if (body_.size() > kMaxNotificationBytes)
        throw Error(Code::kInvalid, "the payload is too long");
      context_->inbox.put({request_.region.id, handshake_.peer_address(), body_});
      return reply();
    case Op::kHold:
      versions.hold(request_.argument);
      return reply(versions.sequence());
    case Op::kRelease:
      versions.release(request_.argument);
      return reply(versions.sequence());
    case Op::kCheck:
      return reply(versions.sequence());
    default:
      throw Error(Code::kUnavailable, "the owner does not know this request");
  }
}

uint64_t Session::check_access(Direction direction) const {
  if (direction == Direction::kWrite && !region_->writable()) {
    throw Error(Code::kDenied, "the region is read-only");
  }
  if (extents_.size() > kMaxRequestBlocks) throw Error(Code::kInvalid, "too many blocks");
  uint64_t size = region_->layout().nbytes(), total = 0;
  for (const Extent& extent : extents_) {
    if (extent.offset > size || extent.length > size - extent.offset ||
        __builtin_add_overflow(total, extent.length, &total)) {
      throw Error(Code::kOutOfRange, "a range lies outside the region");
    }
  }
  return total;
}

void Session::prepare_payload() {
  bool reads = request_.op == Op::kRead;
  // The ring takes the writes of every local transport.
  if ((reads || !ring()) && !context_->settings.transports.has(wire().stream().transport())) {
    throw Error(Code::kUnavailable, "the owner does not allow this transport");
  }
  Decoder(body_).get_rest(extents_);
  if (check_access(reads ? Direction::kRead : Direction::kWrite) != request_.argument) {
    throw Error(Code::kInvalid, "the ranges do not add up to the payload");
  }
  if (!reads) region_->note_written(extents_);
  payload_.gate = region_.get();
  payload_.cursor = Cursor(region_->layout(), extents_);
  payload_.left = request_.argument;
}

void Session::report_payload() {
  if (payload_.fate == Payload::kWithdrawn) return refuse(region_closed());
  if (payload_.fate == Payload::kUnmapped) return refuse(payload_.failure);
  if (payload_.cut_short) return refuse({Code::kCancelled, "the writer has cancelled"});
  reply();
}

void Session::map_segment() {
  Gate::Pin pin(region_.get());
  if (!pin) throw Error(region_closed());
  const Segment* segment = region_->segment(request_.argument);
  if (!trusted_ || segment == nullptr || !context_->settings.transports.has(Transport::kMapped)) {
    throw Error(Code::kDenied, "this memory cannot be mapped");
  }
  if (!ring()->send_descriptor(segment->memfd())) throw_errno("passing a descriptor");
  reply(0, {}, Reply::kWithDescriptor);
}

// Has no reply. If it fails, so does the pull that needs the segment.
void Session::accept_offer() {
  if (!trusted_) return;
  attempt([this] {
    Descriptor memfd = ring()->take_descriptor();
    imports_.add(request_.argument, Decoder(body_).get<uint64_t>(), memfd);
  });
}

void Session::pull() {
  if (!trusted_) throw Error(Code::kPathRefused, "the writer is another user");
  Decoder body(body_);
  std::vector<SourceRun> runs;
  std::string device_export;
  if (request_.flags & Request::kFromDevice) body.get_list(device_export);
  body.get_list(extents_);
  body.get_rest(runs);
  check_access(Direction::kWrite);
  region_->note_written(extents_);
  std::unique_ptr<DeviceImport> devices;
  if (!device_export.empty())
    devices = device_imports_.open(device_export, region_->layout().device());
  pull_from_writer(*context_, *ring(), imports_,
                   {request_, *region_, extents_, runs, devices.get()});
  // Before the writer hears that it may free the memory.
  devices.reset();
  reply();
  wire().flush();
  wire().end_turn();
}

void Session::reply(uint64_t value, std::string_view body, uint16_t flags) {
  if (body.size() > kMaxLongBody)
    throw Error(Code::kUnavailable, "the region is too complex to list");
  wire().queue(bytes_of(Reply{Code::kOk, flags, static_cast<uint32_t>(body.size()), value}));
  wire().queue(body);
}

void Session::refuse(const Status& why) {
  wire().queue(bytes_of(Reply{why.code, 0, static_cast<uint32_t>(why.cause.size()), 0}));
  wire().queue(why.cause);
}

}  // namespace ferry

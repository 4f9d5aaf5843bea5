#include "rma/client_connection.hpp"

#include "rma/peer.hpp"

namespace ferry {
namespace {

// The in-flight limits keep the wire full, yet let cancelled work drain soon.
constexpr size_t kMinInFlight = 2;
constexpr size_t kMaxBulkInFlight = 3;
constexpr uint64_t kMaxBytesInFlight = 8 * MiB;

Payload payload_of(const InFlightRequest& sent) {
  Payload payload;
  payload.gate = sent.op;
  payload.cursor = Cursor(*sent.layout, sent.extents);
  payload.left = sent.nbytes;
  return payload;
}

}  // namespace

ClientConnection::ClientConnection(std::unique_ptr<Stream> stream, std::shared_ptr<Peer> peer,
                                   Target target, bool bulk, size_t path)
    : Connection(std::move(stream), peer->context()),
      peer_(std::move(peer)),
      bulk_(bulk),
      path_(path),
      greeting_(handshake().greet(std::move(target))),
      sender_(send_requests()),
      receiver_(receive_replies()) {
  if (peer_->has_several_paths()) base_.probe_often(socket_);
}

void ClientConnection::check_path() {
  path_state_ = PathState::kUncertain;
  try_look([&] { path_state_ = base_.state_of_path(socket_); });
}

void ClientConnection::advance(bool signalled) {
  if (!established()) {
    if (!greeting_.step()) {
      wire().flush();
      return;
    }
    pace_.note_handshake(now() - dialled_);
    owner_clock_.note_reading(0);
    establish();
    peer_->on_ready(*this, handshake());
  }
  uint64_t received = wire().bytes_received(), sent = wire().bytes_sent();
  if (signalled || !in_flight_.empty()) receiver_.step();
  // New requests pile up in the socket of a frozen owner too, so only the oldest one's bytes count.
  bool sending_oldest = sent_ == 0;
  sender_.step();
  wire().flush();
  bool moved =
      wire().bytes_received() != received || (sending_oldest && wire().bytes_sent() != sent);
  if (moved || (!waiting_ && !in_flight_.empty())) last_progress_ = now();
  waiting_ = !in_flight_.empty();
  // The owner needs every core for a pull.
  lingers_ = waiting_ && !bulk_ && pollers_ == 0 && in_flight_.front().request.op != Op::kPull;
}

Wants ClientConnection::wants() {
  Wants wants = wire().wants();
  wants.input = !established() || !in_flight_.empty();
  return wants;
}

void ClientConnection::note_delivery() {
  if (!waiting_) return;
  try_look([this] {
    uint64_t delivered = bytes_delivered();
    if (delivered_ && delivered > *delivered_) last_progress_ = now();
    delivered_ = delivered < wire().bytes_sent() ? std::optional(delivered) : std::nullopt;
  });
}

bool ClientConnection::has_tasks() const { return peer_->has_queued(); }

bool ClientConnection::has_write_in_flight() const {
  return std::ranges::any_of(in_flight_, &InFlightRequest::writes);
}

bool ClientConnection::has_room() const {
  if (writes_expired_ && has_write_in_flight()) return false;
  if (in_flight_.size() < kMinInFlight) return true;
  if (bulk_) return in_flight_.size() < kMaxBulkInFlight;
  return in_flight_.size() < kMaxRequestsInFlight && bytes_in_flight_ < kMaxBytesInFlight;
}

void ClientConnection::queue(const InFlightRequest& sent) {
  SessionKeys& keys = handshake().keys();
  Request request = sent.request;
  std::string sealed;
  if (!moves_data(request.op))
    keys.seal(request.region.secret, SessionKeys::Body::kRequest, sealed = sent.body);
  const std::string& body = moves_data(request.op) ? sent.body : sealed;
  request.region.secret = keys.token_for(request.region.secret);
  request.body_bytes = body.size();
  if (sent.writes()) {
    request.expires = owner_clock_.lower_bound_at(sent.expires);
    if (std::exchange(writes_expired_, false)) request.flags |= Request::kResumes;
  }
  wire().queue(bytes_of(request));
  wire().queue(body);
}

Coroutine ClientConnection::send_requests() {
  while (true) {
    while (wire().congested() && !wire().flush()) co_await Pause{};
    InFlightRequest picked;
    while (!has_room() || !peer_->pick(*this, picked)) co_await Pause{};
    InFlightRequest& sent = in_flight_.emplace_back(std::move(picked));
    bytes_in_flight_ += sent.nbytes;
    sent.number = requests_++;
    if (peer_->has_several_paths()) sent.since = now();

    if (pass_segments(std::exchange(sent.segments, {})))
      sent.request.flags |= Request::kWithSegments;
    queue(sent);
    if (sent.request.op == Op::kWrite) {
      Payload payload = payload_of(sent);
      while (!wire().write(payload)) co_await Pause{};
      if (payload.fate == Payload::kUnmapped) sent.op->finish(payload.failure);
    }
    ++sent_;
  }
}

void ClientConnection::check(const Reply& reply) const {
  if (reply.code == Code::kOwnerGone) throw Error(engine_gone());
  if (sent_ == 0) throw_malformed("it answered a request that was not made");
  if (reply.body_bytes > kMaxLongBody) throw_malformed("a reply is too long");
  if (reply.code > Code::kPathRefused) throw_malformed("a reply has an unknown code");
}

bool ClientConnection::read_reply(Reply& reply) {
  const InFlightRequest* next = in_flight_.empty() ? nullptr : &in_flight_.front();
  if (next == nullptr || next->request.op != Op::kRead) return wire().read(reply);
  return wire().read_before(reply, *next->layout, next->nbytes);
}

Coroutine ClientConnection::receive_replies() {
  while (true) {
    Reply reply;
    while (!read_reply(reply)) co_await Pause{};
    check(reply);
    Payload payload;
    if (reply.code == Code::kOk && in_flight_.front().request.op == Op::kRead) {
      payload = payload_of(in_flight_.front());
      while (!wire().read(payload)) co_await Pause{};
    }
    if (payload.cut_short) {
      // A second reply gives the cause.
      while (!wire().read(reply)) co_await Pause{};
      check(reply);
      if (reply.code == Code::kOk) throw_malformed("it cut a read short and gave no cause");
    }
    Response response;
    while (!wire().read(response.body, reply.body_bytes)) co_await Pause{};
    complete(reply, response, payload);
    retry_expired();
    if (in_flight_.empty() && !wire().has_input()) co_await Pause{};
  }
}

void ClientConnection::complete(const Reply& reply, Response& response, const Payload& payload) {
  response.value = reply.value;
  response.flags = reply.flags;
  if (in_flight_.front().request.op == Op::kOpen) receive_segments();
  if (reply.code != Code::kOk) {
    response.status = {reply.code, printable(response.body)};
  } else if (payload.fate == Payload::kUnmapped) {
    response.status = payload.failure;
  } else {
    handshake().keys().unseal(in_flight_.front().request.region.secret, SessionKeys::Body::kReply,
                              response.body);
  }
  if (reply.code == Code::kPathRefused) forget_passed_segments();

  InFlightRequest sent = std::move(in_flight_.front());
  in_flight_.pop_front();
  --sent_;
  bytes_in_flight_ -= sent.nbytes;
  if (peer_->has_several_paths() && sent.nbytes > 0 && response.status.ok())
    pace_.note_piece(sent.nbytes, sent.since);
  bool expired = sent.writes() && reply.code != Code::kOk && (reply.flags & Reply::kExpired);
  if (expired || (sent.writes() && reply.code == Code::kOk)) owner_clock_.note_reading(reply.value);
  writes_expired_ |= expired;
  if (expired && !sent.op->closed()) return expired_.push_back(std::move(sent));
  sent.op->on_response(response);
  if (peer_->retire(sent, this)) sent.op->on_last_response();
}

void ClientConnection::retry_expired() {
  if (!expired_.empty() && !has_write_in_flight()) peer_->retry(std::exchange(expired_, {}));
}

void ClientConnection::on_closing(const Status&) {
  greeting_ = {};
  sender_ = {};
  receiver_ = {};
  waiting_ = false;
}

void ClientConnection::on_closed(const Status& why) {
  std::ranges::move(std::exchange(in_flight_, {}), std::back_inserter(expired_));
  peer_->lose(*this, why, handshake().hello().connection_id(), std::exchange(expired_, {}));
}

}  // namespace ferry

#include "engine/lane.hpp"

#include "engine/link.hpp"

namespace ferry {
namespace {

// Enough to keep the wire full, and little enough that cancelled work drains soon.
constexpr size_t kMinInFlight = 2;
constexpr size_t kMaxInFlight = 256;
constexpr size_t kMaxBulkInFlight = 3;
constexpr uint64_t kMaxBytesInFlight = 8 * MiB;
// Covers a round trip in a data centre, or waking the owner's thread.
constexpr Duration kDriveTime = std::chrono::microseconds(200);

Payload payload_of(const Exchange& exchange) {
  Payload payload;
  payload.gate = exchange.errand.get();
  payload.cursor = Cursor(*exchange.layout, exchange.extents);
  payload.left = exchange.nbytes;
  return payload;
}

}  // namespace

Lane::Lane(std::unique_ptr<Stream> stream, std::shared_ptr<Link> link, bool bulk)
    : Connection(std::move(stream), link->context().next_reactor()),
      link_(std::move(link)),
      bulk_(bulk),
      handshake_(wire(), link_->context().settings.key),
      greeting_(handshake_.greet(link_->target().hello, link_->target().own_address)),
      sender_(send_requests()),
      receiver_(receive_replies()) {}

void Lane::advance(bool signalled) {
  if (!ready_) {
    if (!greeting_.step()) {
      wire().flush();
      return;
    }
    link_->on_ready(*this, handshake_.welcome(), ring());
    ready_ = true;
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
  lingers_ = waiting_ && !bulk_ && drivers_ == 0 && in_flight_.front().request.op != Op::kPull;
}

Wants Lane::wants() {
  if (drivers_ > 0) return {};
  Wants wants = wire().wants();
  wants.input = !ready_ || !in_flight_.empty();
  return wants;
}

void Lane::note_delivery() {
  if (!waiting_) return;
  try_look([this] {
    uint64_t undelivered = wire().stream().undelivered();
    uint64_t delivered = wire().bytes_sent() - undelivered;
    if (delivered_ && delivered > *delivered_) last_progress_ = now();
    delivered_ = undelivered > 0 ? std::optional(delivered) : std::nullopt;
  });
}

void Lane::notify() {
  if (drivers_ == 0) wake();
}

void Lane::drive(const Gate& goal, Instant deadline) {
  ++drivers_;
  rest();
  for (Instant until = now() + kDriveTime; !goal.done();) {
    std::optional<Pulse> pulse = try_poll();
    if (pulse == Pulse::kEnded || goal.done()) break;
    Instant time = now();
    if (pulse == Pulse::kWorked) until = time + kDriveTime;
    if (time >= std::min(until, deadline)) break;
    if (pulse != Pulse::kWorked) relax();
  }
  // Work that arrived while we drove has woken nobody.
  --drivers_;
  if (waiting_ || !ready_ || link_->has_queued()) hand_over();
}

void Lane::hand_over() {
  if (try_poll() != Pulse::kIdle || !rest()) wake();
}

bool Lane::has_room() const {
  if (in_flight_.size() < kMinInFlight) return true;
  if (bulk_) return in_flight_.size() < kMaxBulkInFlight;
  return in_flight_.size() < kMaxInFlight && bytes_in_flight_ < kMaxBytesInFlight;
}

Routine Lane::send_requests() {
  while (true) {
    while (wire().congested() && !wire().flush()) co_await Pause{};
    Exchange picked;
    while (!has_room() || !link_->pick(*this, picked)) co_await Pause{};
    Exchange& exchange = in_flight_.emplace_back(std::move(picked));
    bytes_in_flight_ += exchange.nbytes;

    for (const auto& segment : std::exchange(exchange.segments, {})) offer(segment);
    exchange.request.body_bytes = exchange.body.size();
    wire().queue(bytes_of(exchange.request));
    wire().queue(exchange.body);
    if (exchange.request.op == Op::kWrite) {
      Payload payload = payload_of(exchange);
      while (!wire().write(payload)) co_await Pause{};
      if (payload.fate == Payload::kUnmapped) exchange.errand->finish(payload.failure);
    }
    ++sent_;
  }
}

void Lane::offer(const std::shared_ptr<Segment>& segment) {
  if (offered_.contains(segment->id()) || !ring()->send_descriptor(segment->memfd())) return;
  offered_[segment->id()] = segment;
  uint64_t nbytes = segment->nbytes();
  wire().queue(bytes_of(Request{Op::kOffer, 0, sizeof nbytes, {}, segment->id()}));
  wire().queue(bytes_of(nbytes));
}

void Lane::check(const Reply& reply) const {
  if (reply.code == Code::kOwnerGone) throw Error(engine_gone());
  if (sent_ == 0) throw_malformed("it answered a request that was not made");
  if (reply.body_bytes > kMaxLongBody) throw_malformed("a reply is too long");
  if (reply.code > Code::kPathRefused) throw_malformed("a reply has an unknown code");
  if ((reply.flags & Reply::kWithDescriptor) && !ring()) throw_malformed("tcp has no descriptors");
}

Routine Lane::receive_replies() {
  while (true) {
    Reply reply;
    while (!wire().read(reply)) co_await Pause{};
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
    Answer answer;
    while (!wire().read(answer.body, reply.body_bytes)) co_await Pause{};
    complete(reply, answer, payload);
    if (in_flight_.empty() && !wire().has_input()) co_await Pause{};
  }
}

void Lane::complete(const Reply& reply, Answer& answer, const Payload& payload) {
  answer.value = reply.value;
  if (reply.flags & Reply::kWithDescriptor) answer.descriptor = ring()->take_descriptor();
  if (reply.code != Code::kOk) {
    answer.status = {reply.code, printable(answer.body)};
  } else if (payload.fate == Payload::kUnmapped) {
    answer.status = payload.failure;
  }
  if (reply.code == Code::kPathRefused) offered_.clear();

  Exchange exchange = std::move(in_flight_.front());
  in_flight_.pop_front();
  --sent_;
  bytes_in_flight_ -= exchange.nbytes;
  exchange.errand->answered(answer);
  if (link_->retire(*this, exchange)) exchange.errand->all_answered();
}

void Lane::on_tidy() {
  std::erase_if(offered_, [](const auto& entry) { return entry.second.expired(); });
}

void Lane::on_closing(const Status&) {
  greeting_ = {};
  sender_ = {};
  receiver_ = {};
  in_flight_.clear();
  waiting_ = false;
}

void Lane::on_closed(const Status& why) {
  // The link gets by without a bulk lane that it never had.
  if (!bulk_ || ready_) link_->close(why);
}

}  // namespace ferry

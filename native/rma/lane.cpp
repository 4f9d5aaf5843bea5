#include "rma/lane.hpp"

#include "rma/link.hpp"

namespace ferry {
namespace {

// Enough to keep the wire full, and little enough that cancelled work drains soon.
constexpr size_t kMinInFlight = 2;
constexpr size_t kMaxInFlight = 256;
constexpr size_t kMaxBulkInFlight = 3;
constexpr uint64_t kMaxBytesInFlight = 8 * MiB;

Payload payload_of(const Exchange& exchange) {
  Payload payload;
  payload.gate = exchange.errand.get();
  payload.cursor = Cursor(*exchange.layout, exchange.extents);
  payload.left = exchange.nbytes;
  return payload;
}

}  // namespace

Lane::Lane(std::unique_ptr<Stream> stream, std::shared_ptr<Link> link, bool bulk)
    : Connection(std::move(stream), link->context()),
      link_(std::move(link)),
      bulk_(bulk),
      greeting_(handshake().greet(link_->target())),
      sender_(send_requests()),
      receiver_(receive_replies()) {}

void Lane::advance(bool signalled) {
  if (!established()) {
    if (!greeting_.step()) {
      wire().flush();
      return;
    }
    establish();
    link_->on_ready(*this, handshake().welcome());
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

Wants Lane::wants() {
  Wants wants = wire().wants();
  wants.input = !established() || !in_flight_.empty();
  return wants;
}

void Lane::note_delivery() {
  if (!waiting_) return;
  try_look([this] {
    uint64_t delivered = bytes_delivered();
    if (delivered_ && delivered > *delivered_) last_progress_ = now();
    delivered_ = delivered < wire().bytes_sent() ? std::optional(delivered) : std::nullopt;
  });
}

bool Lane::has_tasks() const { return link_->has_queued(); }

bool Lane::has_room() const {
  if (in_flight_.size() < kMinInFlight) return true;
  if (bulk_) return in_flight_.size() < kMaxBulkInFlight;
  return in_flight_.size() < kMaxInFlight && bytes_in_flight_ < kMaxBytesInFlight;
}

Coroutine Lane::send_requests() {
  while (true) {
    while (wire().congested() && !wire().flush()) co_await Pause{};
    Exchange picked;
    while (!has_room() || !link_->pick(*this, picked)) co_await Pause{};
    Exchange& exchange = in_flight_.emplace_back(std::move(picked));
    bytes_in_flight_ += exchange.nbytes;

    if (pass_segments(std::exchange(exchange.segments, {})))
      exchange.request.flags |= Request::kWithSegments;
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

void Lane::check(const Reply& reply) const {
  if (reply.code == Code::kOwnerGone) throw Error(engine_gone());
  if (sent_ == 0) throw_malformed("it answered a request that was not made");
  if (reply.body_bytes > kMaxLongBody) throw_malformed("a reply is too long");
  if (reply.code > Code::kPathRefused) throw_malformed("a reply has an unknown code");
}

Coroutine Lane::receive_replies() {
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
  answer.flags = reply.flags;
  if (in_flight_.front().request.op == Op::kOpen) receive_segments();
  if (reply.code != Code::kOk) {
    answer.status = {reply.code, printable(answer.body)};
  } else if (payload.fate == Payload::kUnmapped) {
    answer.status = payload.failure;
  }
  if (reply.code == Code::kPathRefused) forget_passed_segments();

  Exchange exchange = std::move(in_flight_.front());
  in_flight_.pop_front();
  --sent_;
  bytes_in_flight_ -= exchange.nbytes;
  exchange.errand->answered(answer);
  if (link_->retire(*this, exchange)) exchange.errand->all_answered();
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
  if (!bulk_ || established()) link_->close(why);
}

}  // namespace ferry

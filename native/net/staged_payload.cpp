// The part of `Wire` for payloads in device memory. Unless the stream carries that, they pass
// through the two halves of a staging buffer: the device works on one while the stream has the
// other. No copy outlasts a call, because a pin must not be held while a peer is awaited.

#include "device/copy.hpp"
#include "net/wire.hpp"

namespace ferry {
namespace {

constexpr uint64_t kHalf = Staging::kBytes / 2;

DeviceCarrier* carrier_of(Stream& stream, const Payload& payload) {
  const Layout& layout = payload.cursor.layout();
  // Packing short runs takes the host anyway.
  return layout.has_short_runs() ? nullptr : stream.carrier_for(layout.device());
}

}  // namespace

// Bytes that have left the device and are not yet sent.
struct Payload::Outflow {
  explicit Outflow(Device device) : staging(device) {}

  Staging staging;
  Extent sending{0, 0};
  Extent next{0, 0};
};

bool Wire::write_carried(Payload& payload, DeviceCarrier& carrier) {
  if (!out_.empty() && !flush()) return false;
  while (payload.left > 0) {
    Span room = out_budget_ > 0 ? carrier.room_on_device() : Span{};
    if (room.nbytes == 0) return count_sent(0);
    Payload::Length length = std::min(room.nbytes - sizeof length, payload.left);
    SpanCursor to(room);
    bool copied = payload.guard([&] {
      scatter(to.cursor(), reinterpret_cast<const std::byte*>(&length), sizeof length);
      copy(to.cursor(), payload.cursor, length);
    });
    if (!copied) break;
    carrier.send_from_room(count_sent(sizeof length + length));
    payload.left -= length;
  }
  return true;
}

bool Wire::read_carried(Payload& payload, DeviceCarrier& carrier) {
  while (payload.left > 0) {
    if (payload.left_in_fragment == 0 && !has_input()) {
      // Reading the length through the stream would take the bytes behind it to the host too.
      Span bytes = in_budget_ > 0 ? carrier.arrived_anywhere() : Span{};
      if (bytes.nbytes == 0) return count_received(0);
      in_begin_ = 0;
      in_end_ = std::min(bytes.nbytes, sizeof(Payload::Length));
      gather(in_.get(), SpanCursor(bytes).cursor(), in_end_);
      carrier.consume_arrived(count_received(in_end_));
    }
    if (!enter_fragment(payload)) return false;
    Span bytes = has_input()      ? Span::contiguous(in_.get() + in_begin_, in_end_ - in_begin_)
                 : in_budget_ > 0 ? carrier.arrived_anywhere()
                                  : Span{};
    uint64_t step = std::min<uint64_t>(bytes.nbytes, payload.left_in_fragment);
    if (step == 0) return count_received(0);
    SpanCursor from(bytes);
    if (!payload.guard([&] { copy(payload.cursor, from.cursor(), step); })) break;
    payload.count_received(step);
    if (has_input()) {
      in_begin_ += step;
    } else {
      carrier.consume_arrived(count_received(step));
    }
  }
  return true;
}

// Finishes the fragment that is being sent, whose bytes have already left the user's memory.
void Wire::queue_staged(Payload& payload) {
  auto out = std::exchange(payload.outflow, nullptr);
  if (!out) return;
  queue({reinterpret_cast<char*>(out->staging.data()) + out->sending.offset, out->sending.length});
  payload.left -= out->sending.length;
}

bool Wire::write_staged(Payload& payload) {
  auto out = payload.outflow;
  if (DeviceCarrier* carrier = out ? nullptr : carrier_of(*stream_, payload))
    return write_carried(payload, *carrier);
  if (!out) out = std::make_shared<Payload::Outflow>(payload.cursor.layout().device());
  payload.outflow = out;
  DeviceCopies copies;
  auto download = [&](uint64_t offset) {
    out->next = {offset, std::min(payload.left - out->sending.length, kHalf)};
    start_download(copies, payload.cursor, out->staging, offset, out->next.length);
  };
  while (payload.left > 0) {
    if (out->sending.length == 0) {
      if (out->next.length == 0 && !payload.guard([&] { download(0); })) return true;
      if (!payload.guard([&] { copies.finish(); })) return true;
      out->sending = out->next;
      queue(bytes_of(static_cast<Payload::Length>(out->sending.length)));
      if (!payload.guard([&] { download(kHalf - out->sending.offset); })) return true;
    }
    iovec runs[] = {queued(), {out->staging.data() + out->sending.offset, out->sending.length}};
    size_t moved = send(std::span(runs).subspan(out_.empty()));
    if (moved == 0) return !payload.guard([&] { copies.finish(); });
    size_t staged = dequeue(moved);
    out->sending = {out->sending.offset + staged, out->sending.length - staged};
    payload.left -= staged;
  }
  payload.outflow.reset();
  return true;
}

bool Wire::read_staged(Payload& payload) {
  if (DeviceCarrier* carrier = carrier_of(*stream_, payload))
    return read_carried(payload, *carrier);
  Staging staging(payload.cursor.layout().device());
  DeviceCopies copies;
  bool flowing = true;
  for (uint64_t half = 0; flowing && payload.left > 0; half = kHalf - half) {
    uint64_t filled = 0;
    while (flowing && filled < kHalf && payload.left > 0 && (flowing = enter_fragment(payload))) {
      iovec room{staging.data() + half + filled,
                 std::min<uint64_t>(payload.left_in_fragment, kHalf - filled)};
      size_t moved = std::min(room.iov_len, in_end_ - in_begin_);
      std::memcpy(room.iov_base, in_.get() + in_begin_, moved);
      in_begin_ += moved;
      if (moved == 0) moved = receive({&room, 1});
      payload.count_received(moved);
      filled += moved;
      flowing = moved > 0;
    }
    bool intact = payload.guard([&] {
      copies.finish();
      start_upload(copies, payload.cursor, staging, half, filled);
    });
    if (!intact) return true;
  }
  payload.guard([&] { copies.finish(); });
  return flowing;
}

}  // namespace ferry

// The part of `Wire` for payloads in device memory. Unless the stream carries that, they pass
// through the two halves of a staging buffer: the device works on one while the stream has the
// other. A staging thread makes each copy under a pin of its own, so no call here waits for a
// device, and no pin is held while a peer is awaited.

#include "net/staged_payload.hpp"

#include <cstring>

#include "device/staging_threads.hpp"

namespace ferry {
namespace {

constexpr uint64_t kHalf = Staging::kBytes / 2;

}  // namespace

bool Payload::collect_copy() {
  if (!copying) return true;
  if (!copying->done()) return false;
  Status outcome = std::exchange(copying, nullptr)->outcome();
  if (outcome.ok() || fate != kIntact) return true;
  outcome.code == Code::kCancelled ? void(fate = kWithdrawn) : fail(std::move(outcome));
  return true;
}

std::shared_ptr<Operation> Wire::start_on_device(std::shared_ptr<Gate> gate,
                                                 std::function<void()> work) {
  std::shared_ptr<Operation> ended = start_staging(std::move(gate), std::move(work));
  ended->when_done(wake_);
  return ended;
}

// Finishes the fragment that is being sent, whose bytes have already left the user's memory.
void Wire::queue_staged(Payload& payload) {
  auto out = std::exchange(payload.staged, nullptr);
  if (!out || out->on_host.length == 0) return;
  queue({reinterpret_cast<char*>(out->buffer->data()) + out->on_host.offset, out->on_host.length});
  payload.left -= out->on_host.length;
}

bool Wire::write_staged(Payload& payload) {
  std::optional<DeviceCarrier*> carrier = carrier_for(payload);
  if (!carrier) return false;
  if (!payload.staged) payload.staged = std::make_shared<Payload::Staged>();
  if (*carrier) return write_carried(payload, **carrier);
  Payload::Staged& out = *payload.staged;
  auto download = [&](uint64_t offset) {
    out.copied = {offset, std::min(payload.left - out.on_host.length, kHalf)};
    payload.copying = start_on_device(
        payload.gate, [state = payload.staged, offset, device = payload.cursor.layout().device(),
                       part = PayloadPart(payload.cursor, out.copied.length)] {
          if (!state->buffer) state->buffer = std::make_unique<Staging>(device);
          DeviceCopies copies;
          Cursor from = part.cursor();
          start_download(copies, from, *state->buffer, offset, part.nbytes());
          copies.finish();
        });
  };
  while (payload.left > 0) {
    if (out.on_host.length == 0) {
      if (!payload.copying) download(0);
      if (!payload.collect_copy()) return false;
      if (payload.fate != Payload::kIntact) return true;
      out.on_host = out.copied;
      queue(bytes_of(static_cast<Payload::Length>(out.on_host.length)));
      if (payload.left > out.on_host.length) download(kHalf - out.on_host.offset);
    }
    iovec runs[] = {queued(), {out.buffer->data() + out.on_host.offset, out.on_host.length}};
    size_t moved = send(std::span(runs).subspan(out_.empty()));
    if (moved == 0) return false;
    size_t staged = dequeue(moved);
    out.on_host = {out.on_host.offset + staged, out.on_host.length - staged};
    payload.left -= staged;
  }
  payload.staged.reset();
  return true;
}

bool Wire::read_staged(Payload& payload) {
  std::optional<DeviceCarrier*> carrier = carrier_for(payload);
  if (!carrier) return await_device();
  if (!payload.staged) payload.staged = std::make_shared<Payload::Staged>();
  if (*carrier) return read_carried(payload, **carrier);
  Payload::Staged& in = *payload.staged;
  Device device = payload.cursor.layout().device();
  if (!in.allocating && !in.buffer && !(in.buffer = Staging::if_idle(device))) {
    in.allocating = true;
    payload.copying = start_on_device(nullptr, [state = payload.staged, device] {
      state->buffer = std::make_unique<Staging>(device);
    });
  }
  if (in.allocating && !payload.collect_copy()) return await_device();
  in.allocating = false;

  bool flowing = true;
  while (flowing && payload.left > 0 && payload.fate == Payload::kIntact) {
    Extent& filled = in.on_host;
    while (flowing && filled.length < kHalf && payload.left > 0 &&
           (flowing = enter_fragment(payload))) {
      iovec room{in.buffer->data() + filled.offset + filled.length,
                 std::min<uint64_t>(payload.left_in_fragment, kHalf - filled.length)};
      size_t moved = std::min(room.iov_len, in_end_ - in_begin_);
      std::memcpy(room.iov_base, in_.get() + in_begin_, moved);
      in_begin_ += moved;
      if (moved == 0) moved = receive({&room, 1});
      payload.count_received(moved);
      filled.length += moved;
      flowing = moved > 0;
    }
    if (!payload.collect_copy()) return flowing && await_device();
    upload_staged(payload);
  }
  return flowing;
}

// Hands the half that has been filled to the device, and turns to the other.
void Wire::upload_staged(Payload& payload) {
  Extent& filled = payload.staged->on_host;
  if (filled.length == 0 || payload.fate != Payload::kIntact) return;
  payload.copying = start_on_device(
      payload.gate, [state = payload.staged, offset = filled.offset, expiry = payload.expiry,
                     part = PayloadPart(payload.cursor, filled.length)] {
        expiry.check();
        DeviceCopies copies;
        Cursor to = part.cursor();
        start_upload(copies, to, *state->buffer, offset, part.nbytes());
        copies.finish();
      });
  filled = {kHalf - filled.offset, 0};
}

bool Wire::finish_uploads(Payload& payload) {
  do {
    if (!payload.collect_copy()) return await_device();
    upload_staged(payload);
  } while (payload.copying);
  payload.staged.reset();
  return true;
}

}  // namespace ferry

// The part of `Wire` for payloads in device memory, on a stream whose own buffers are on the
// device. A staging thread makes each copy between the two.

#include <cstring>

#include "device/blocking_calls.hpp"
#include "net/staged_payload.hpp"

namespace ferry {
namespace {

std::shared_ptr<std::byte> allocate_on(Device device, uint64_t nbytes) {
  return {OnDevice(device)->allocate(nbytes), [device](std::byte* memory) {
            start_blocking_call(device, [=] { OnDevice(device)->free(memory); });
          }};
}

}  // namespace

struct Wire::Carriage {
  Device device;
  DeviceCarrier* carrier = nullptr;  // Set once it has `memory`.
  std::shared_ptr<std::byte> memory;
  std::shared_ptr<Operation> allocated;
  // Bytes that arrived on the device and are wanted on the host.
  std::vector<std::byte> strays;
  std::shared_ptr<Operation> strays_copied;
};

std::optional<DeviceCarrier*> Wire::carrier_for(const Payload& payload) {
  Device device = payload.cursor.layout().device();
  // Packing short runs takes the host anyway.
  if (payload.cursor.layout().has_short_runs()) return nullptr;
  DeviceCarrier* offered = stream_->carrier_for(device);
  if (offered == nullptr) return nullptr;
  if (!carriage_) {
    carriage_ = std::make_shared<Carriage>(Carriage{.device = device});
    carriage_->allocated =
        start_on_device(nullptr, [carriage = carriage_, nbytes = offered->buffer_bytes()] {
          carriage->memory = allocate_on(carriage->device, nbytes);
        });
  }
  if (!carriage_->allocated->done()) return std::nullopt;
  if (carriage_->memory && !carriage_->carrier) {
    offered->use_buffers(carriage_->device, carriage_->memory);
    carriage_->carrier = offered;
  }
  return carriage_->carrier;
}

bool Wire::bring_input_to_host() {
  Carriage& carriage = *carriage_;
  if (carriage.carrier == nullptr) return true;
  if (!carriage.strays_copied) {
    Span bytes = carriage.carrier->arrived_anywhere();
    if (bytes.nbytes == 0 || !bytes.on_device()) return bytes.nbytes > 0;
    carriage.strays.resize(bytes.nbytes);
    carriage.strays_copied = start_on_device(nullptr, [carriage = carriage_, bytes] {
      gather(carriage->strays.data(), SpanCursor(bytes).cursor(), bytes.nbytes);
    });
  }
  if (!carriage.strays_copied->done()) return await_device();
  require(std::exchange(carriage.strays_copied, nullptr)->outcome());
  carriage.carrier->replace_arrived(carriage.strays);
  return true;
}

bool Wire::write_carried(Payload& payload, DeviceCarrier& carrier) {
  Extent& copied = payload.staged->copied;
  while (payload.left > 0) {
    if (!payload.copying) {
      if (!out_.empty() && !flush()) return false;
      Span room = out_budget_ > 0 ? carrier.room_on_device() : Span{};
      if (room.nbytes == 0) return count_sent(0);
      copied.length = std::min(room.nbytes - sizeof(Payload::Length), payload.left);
      PayloadPart part(payload.cursor, copied.length);
      payload.copying = start_on_device(payload.gate, [room, part, keeper = carriage_->memory] {
        Payload::Length length = part.nbytes();
        SpanCursor to(room);
        Cursor from = part.cursor();
        scatter(to.cursor(), reinterpret_cast<const std::byte*>(&length), sizeof length);
        copy(to.cursor(), from, length);
      });
    }
    if (!payload.collect_copy()) return false;
    if (payload.fate != Payload::kIntact) break;
    carrier.send_from_room(count_sent(sizeof(Payload::Length) + copied.length));
    payload.left -= copied.length;
  }
  return true;
}

// Nothing is taken off the stream until its copy has ended.
bool Wire::read_carried(Payload& payload, DeviceCarrier& carrier) {
  constexpr size_t kLengthBytes = sizeof(Payload::Length);
  Payload::Staged& staged = *payload.staged;
  auto arrived = [&] { return in_budget_ > 0 ? carrier.arrived_anywhere() : Span{}; };
  while (payload.left > 0 && !payload.cut_short) {
    if (!payload.copying) {
      Span bytes = has_input() ? Span{} : arrived();
      // Reading a length through the stream would take the bytes behind it to the host too.
      bool with_length = payload.left_in_fragment == 0 && bytes.on_device() &&
                         bytes.nbytes > kLengthBytes && !carriage_->strays_copied;
      if (!with_length) {
        if (!enter_fragment(payload)) return false;
        bytes =
            has_input() ? Span::contiguous(in_.get() + in_begin_, in_end_ - in_begin_) : arrived();
        if (bytes.nbytes == 0) return count_received(0);
      }
      staged.copied.length = with_length
                                 ? std::min(bytes.nbytes - kLengthBytes, payload.left)
                                 : std::min<uint64_t>(bytes.nbytes, payload.left_in_fragment);
      // The stream's buffers on the host end with the connection.
      std::vector<std::byte> kept;
      if (!bytes.on_device()) kept.assign(bytes.base, bytes.base + staged.copied.length);
      Cursor ahead = payload.cursor;
      payload.copying = start_on_device(
          payload.gate, [bytes, with_length, kept = std::move(kept), state = payload.staged,
                         expiry = payload.expiry, part = PayloadPart(ahead, staged.copied.length),
                         keeper = carriage_->memory] {
            expiry.check();
            SpanCursor from(bytes.on_device() ? bytes : Span::contiguous(kept.data(), kept.size()));
            Payload::Length length = part.nbytes();
            if (with_length) {
              gather(reinterpret_cast<std::byte*>(&length), from.cursor(), kLengthBytes);
              state->length = length;
            }
            Cursor to = part.cursor();
            copy(to, from.cursor(), std::min<uint64_t>(length, part.nbytes()));
          });
    }
    if (!payload.collect_copy()) return await_device();
    if (payload.fate != Payload::kIntact) return true;
    if (std::optional<Payload::Length> length = std::exchange(staged.length, std::nullopt)) {
      in_begin_ = 0;
      std::memcpy(in_.get(), &*length, in_end_ = kLengthBytes);
      carrier.consume_arrived(count_received(kLengthBytes));
      if (!enter_fragment(payload)) return false;
    }
    uint64_t step = std::min<uint64_t>(staged.copied.length, payload.left_in_fragment);
    payload.cursor.skip(step);
    payload.count_received(step);
    if (has_input()) {
      in_begin_ += step;
    } else {
      carrier.consume_arrived(count_received(step));
    }
  }
  return !payload.cut_short;
}

}  // namespace ferry

#include "net/wire.hpp"

#include <algorithm>
#include <array>

#include "device/copy.hpp"

namespace ferry {
namespace {

constexpr size_t kInputBytes = 32 * KiB;
constexpr size_t kQueueBytes = 64 * KiB;
constexpr int64_t kTurnBytes = 2 * MiB;
constexpr int64_t kCallCost = 16 * KiB;
constexpr size_t kReadAheadBytes = 4 * KiB;
constexpr size_t kMaxRuns = 512;

bool goes_through_buffer(const Payload& payload) {
  if (payload.fate != Payload::kIntact) return true;
  const Layout& layout = payload.cursor.layout();
  return !layout.raw() && (layout.has_short_runs() || payload.left <= Wire::kSmallPayload);
}

bool is_sent_directly(const Payload& payload) {
  const Layout& layout = payload.cursor.layout();
  if (!layout.raw()) return !goes_through_buffer(payload);
  // Raw memory could vanish in the middle of a fragment that was sent from it directly.
  return payload.may_pad && payload.left > Wire::kSmallPayload && !layout.has_short_runs();
}

Gate* gate_of(const Payload& payload) {
  return payload.fate == Payload::kIntact && !payload.expiry.passed() ? payload.gate.get()
                                                                      : nullptr;
}

void note_pin(Payload& payload, const Gate::Pin& pin) {
  if (!pin && payload.fate == Payload::kIntact) payload.fate = Payload::kWithdrawn;
}

}  // namespace

Wire::Wire(std::unique_ptr<Stream> stream)
    : stream_(std::move(stream)), in_(std::make_unique_for_overwrite<std::byte[]>(kInputBytes)) {}

void Wire::change_to(std::unique_ptr<Stream> stream) {
  std::string unread(reinterpret_cast<char*>(in_.get() + in_begin_), in_end_ - in_begin_);
  std::string unsent = std::exchange(out_, {}).substr(out_begin_);
  in_begin_ = in_end_ = out_begin_ = 0;
  std::swap(stream, stream_);
  stream_->take_over({std::move(stream), std::move(unsent), std::move(unread)});
}

void Wire::begin_turn() {
  in_budget_ = out_budget_ = kTurnBytes;
  wants_ = {};
  input_awaits_device_ = false;
}

void Wire::tidy() {
  stream_->tidy();
  if (out_.empty()) out_.shrink_to_fit();
}

size_t Wire::receive(std::span<const iovec> runs, bool raw) {
  bool may_receive = in_budget_ > 0 && (!carriage_ || bring_input_to_host());
  size_t moved = may_receive ? stream_->receive(runs, raw) : 0;
  return moved == Stream::kUnmapped ? moved : count_received(moved);
}

size_t Wire::count_received(size_t moved) {
  wants_.input |= moved == 0;
  in_budget_ -= moved + kCallCost;
  received_ += moved;
  return moved;
}

bool Wire::fill(size_t limit) {
  std::memmove(in_.get(), in_.get() + in_begin_, in_end_ - in_begin_);
  in_end_ -= std::exchange(in_begin_, 0);
  iovec room{in_.get() + in_end_, std::min(limit, kInputBytes - in_end_)};
  size_t moved = receive({&room, 1});
  in_end_ += moved;
  return moved > 0;
}

bool Wire::read_exactly(void* out, size_t size, size_t read_ahead) {
  while (in_end_ - in_begin_ < size) {
    if (!fill(read_ahead)) return false;
  }
  std::memcpy(out, in_.get() + in_begin_, size);
  in_begin_ += size;
  return true;
}

bool Wire::read(std::string& body, size_t size) {
  while (body.size() < size) {
    if (!has_input() && !fill()) return false;
    size_t step = std::min(size - body.size(), in_end_ - in_begin_);
    body.append(reinterpret_cast<char*>(in_.get() + in_begin_), step);
    in_begin_ += step;
  }
  return true;
}

bool Wire::enter_fragment(Payload& payload) {
  Payload::Length& length = payload.left_in_fragment;
  if (length > 0) return true;
  if (payload.cut_short || !read_exactly(&length, sizeof length, kReadAheadBytes)) return false;
  payload.awaits_trailer = length == (payload.left | Payload::kHasTrailer) && length > payload.left;
  if (payload.awaits_trailer) length = payload.left;
  if (length > payload.left) throw_malformed("a fragment is longer than the rest of its payload");
  payload.cut_short = length == 0;
  return !payload.cut_short;
}

bool Wire::read(Payload& payload) {
  return read_fragments(payload) && read_trailer(payload) &&
         (!payload.staged || finish_uploads(payload));
}

bool Wire::read_trailer(Payload& payload) {
  if (!payload.awaits_trailer) return true;
  Payload::Length whole;
  if (!read_exactly(&whole, sizeof whole, kReadAheadBytes)) return false;
  payload.awaits_trailer = false;
  payload.cut_short = whole == 0;
  return true;
}

bool Wire::read_fragments(Payload& payload) {
  while (payload.left > 0) {
    Gate::Pin pin(gate_of(payload));
    note_pin(payload, pin);
    if (pin && payload.cursor.layout().on_device()) {
      if (!read_staged(payload)) return payload.cut_short;
    } else if (payload.copying && !payload.collect_copy()) {
      // The copy may still be reading the stream's own buffer.
      return await_device();
    } else if (!enter_fragment(payload)) {
      return payload.cut_short;
    } else if (has_input()) {
      size_t step = std::min<uint64_t>(payload.left_in_fragment, in_end_ - in_begin_);
      if (pin) payload.guard([&] { scatter(payload.cursor, in_.get() + in_begin_, step); });
      in_begin_ += step;
      payload.count_received(step);
    } else if (!(goes_through_buffer(payload) ? fill() : receive_directly(payload))) {
      return false;
    }
  }
  return true;
}

bool Wire::receive_directly(Payload& payload) {
  std::array<iovec, kMaxRuns + 1> runs;
  uint64_t listed = std::min<uint64_t>(payload.left_in_fragment, kTurnBytes);
  size_t count = payload.cursor.peek({runs.data(), kMaxRuns}, listed);
  // The next fragment's length, or the frames behind the payload, come with the same call.
  if (listed == payload.left_in_fragment)
    runs[count++] = {in_.get(), listed == payload.left ? kReadAheadBytes : sizeof(Payload::Length)};
  size_t moved = receive({runs.data(), count}, payload.cursor.layout().raw());
  if (moved == Stream::kUnmapped) {
    payload.fail(unmapped_address());
    return true;
  }
  uint64_t landed = std::min<uint64_t>(moved, listed);
  payload.cursor.skip(landed);
  payload.count_received(landed);
  in_begin_ = 0;
  in_end_ = moved - landed;
  return moved > 0;
}

size_t Wire::send(std::span<const iovec> runs) {
  return count_sent(out_budget_ > 0 ? stream_->send(runs) : 0);
}

// If the stream refuses, the rest of the payload goes through the queue.
size_t Wire::send_raw(std::span<const iovec> runs, Payload& payload) {
  std::optional<size_t> moved = out_budget_ > 0 ? stream_->send_raw(runs) : 0;
  payload.may_pad = moved.has_value();
  return moved ? count_sent(*moved) : 0;
}

size_t Wire::count_sent(size_t moved) {
  wants_.output |= moved == 0;
  out_budget_ -= moved + kCallCost;
  sent_ += moved;
  return moved;
}

// Returns how many of the bytes sent came from beyond the queue.
size_t Wire::dequeue(size_t sent) {
  size_t from_queue = std::min(sent, queued().iov_len);
  out_begin_ += from_queue;
  if (out_begin_ == out_.size()) {
    out_.clear();
    out_begin_ = 0;
  }
  return sent - from_queue;
}

bool Wire::congested() const { return out_.size() >= kQueueBytes; }

bool Wire::flush() {
  while (!out_.empty()) {
    iovec run = queued();
    size_t moved = send({&run, 1});
    if (moved == 0) return false;
    dequeue(moved);
  }
  bool drained = stream_->drain();
  wants_.output |= !drained;
  return drained;
}

bool Wire::write(Payload& payload) {
  while (payload.left > 0 && !payload.cut_short) {
    if (congested() && !flush()) return false;
    Gate::Pin pin(gate_of(payload));
    note_pin(payload, pin);
    if (!pin) {
      // The copy may still be filling the stream's own buffer.
      if (payload.copying && !payload.collect_copy()) return false;
      cut_short(payload);
    } else if (payload.cursor.layout().on_device()) {
      if (!write_staged(payload)) return false;
    } else if (!is_sent_directly(payload)) {
      queue_fragment(payload);
    } else if (!send_fragment(payload)) {
      return false;
    }
  }
  return true;
}

void Wire::cut_short(Payload& payload) {
  queue_staged(payload);
  payload.cut_short = payload.left > 0;
  if (payload.cut_short) queue(bytes_of(Payload::Length{0}));
}

void Wire::queue_from(Payload& payload, size_t nbytes) {
  size_t start = out_.size();
  out_.resize(start + nbytes);
  auto* bytes = reinterpret_cast<std::byte*>(&out_[start]);
  if (payload.guard([&] { gather(bytes, payload.cursor, nbytes); })) {
    payload.left -= nbytes;
  } else {
    out_.resize(start);
  }
}

void Wire::queue_fragment(Payload& payload) {
  Payload::Length length = std::min<uint64_t>(payload.left, kQueueBytes);
  queue(bytes_of(length));
  queue_from(payload, length);
  if (payload.fate != Payload::kIntact) out_.resize(out_.size() - sizeof length);
}

bool Wire::send_fragment(Payload& payload) {
  size_t ahead = queued().iov_len + sizeof(Payload::Length);
  bool raw = payload.cursor.layout().raw();
  uint64_t listed =
      std::min(payload.left, std::max(stream_->send_hint(), ahead + kSmallPayload) - ahead);
  std::array<iovec, kMaxRuns + 2> runs;
  size_t count = 1 + payload.cursor.peek({runs.data() + 1, kMaxRuns}, listed);
  // The stream takes the trailer only after it has read every byte before it.
  bool has_trailer = raw && listed == payload.left;
  Payload::Length whole = 1;
  if (has_trailer) runs[count++] = {&whole, sizeof whole};
  queue(bytes_of(static_cast<Payload::Length>(listed | (has_trailer ? Payload::kHasTrailer : 0))));
  runs[0] = queued();
  size_t moved = raw ? send_raw({runs.data(), count}, payload) : send({runs.data(), count});
  if (moved + sizeof(Payload::Length) <= ahead) {
    // No byte of the fragment has gone, so it can be taken back.
    out_.resize(out_.size() - sizeof(Payload::Length));
    dequeue(moved);
    return moved > 0 || !is_sent_directly(payload);
  }
  size_t taken = dequeue(moved), sent = std::min<size_t>(taken, listed);
  payload.cursor.skip(sent);
  payload.left -= sent;
  // The user may have the memory back before the stream takes more.
  if (sent < listed) queue_from(payload, listed - sent);
  if (raw && payload.fate != Payload::kIntact) {
    out_.append(listed - sent, '\0');
    payload.left -= listed - sent;
    whole = 0;
    payload.cut_short = has_trailer;
  }
  if (has_trailer) queue(bytes_of(whole).substr(taken - sent));
  return true;
}

}  // namespace ferry

#pragma once

#include <memory>
#include <string>

#include "base/codec.hpp"
#include "base/expiry.hpp"
#include "base/gate.hpp"
#include "memory/cursor.hpp"
#include "net/stream.hpp"

namespace ferry {

// A user's bytes on their way to or from a stream. They travel in fragments, each a length and that
// many bytes, and a length of 0 cuts the payload short. A sender starts only a fragment that it can
// finish without the user's memory, so no byte that it sends is made up or stored after a cancel.
struct Payload {
  using Length = uint32_t;
  // Set in the length of a last fragment that may be padded. Another length follows that fragment,
  // and cuts the payload short if it is 0.
  static constexpr Length kHasTrailer = 1u << 31;
  // The state of the local memory. Once that memory is lost, a sender cuts the payload short and a
  // receiver drops the rest.
  enum Fate { kIntact, kWithdrawn, kUnmapped };
  struct Staged;

  // It is shared, because a copy to or from a device may outlast the connection.
  std::shared_ptr<Gate> gate;
  Expiry expiry;  // For a receiver, it withdraws the memory as the gate's closing would.
  Cursor cursor;
  uint64_t left = 0;
  Length left_in_fragment = 0;  // Only a receiver uses it.
  bool awaits_trailer = false;  // The same.
  bool cut_short = false;
  // The exception to the rule above: a failure leaves the destination undefined anyway, so if raw
  // memory vanishes, zeros may finish the fragment. That spares a copy of all of it.
  bool may_pad = false;
  Fate fate = kIntact;
  Status failure;  // Why it is kUnmapped: a bad address, or a device's error.
  std::shared_ptr<Staged> staged;
  std::shared_ptr<Operation> copying;  // Set while a staging thread works for it.

  void count_received(uint64_t nbytes) {
    left -= nbytes;
    left_in_fragment -= nbytes;
  }
  void fail(Status why) {
    fate = kUnmapped;
    failure = std::move(why);
  }
  // False while `copying` runs. After that, its outcome becomes the payload's fate.
  bool collect_copy();
  // Runs work on the memory, and says whether it succeeded.
  template <class Work>
  bool guard(Work&& work) {
    Status status = attempt(work);
    if (status.ok()) return true;
    fail(std::move(status));
    return false;
  }
};

// Frames over a stream. A call that returns false would have blocked or has used up its turn, and
// must be repeated with the same arguments.
class Wire {
 public:
  // Up to this size, copying a payload in with its frames is cheaper than a call of its own.
  static constexpr uint64_t kSmallPayload = 8 * KiB;

  Wire(std::unique_ptr<Stream> stream);

  Stream& stream() { return *stream_; }
  // What is queued or unread by now still belongs to the old stream.
  void change_to(std::unique_ptr<Stream> stream);
  // `wake` is called, on any thread, when a call that waited for a device can be repeated.
  void on_device_ready(std::function<void()> wake) { wake_ = std::move(wake); }

  template <Plain T>
  bool read(T& frame) {
    return read_exactly(&frame, sizeof frame);
  }
  // The same for a frame that a payload for `to` follows. If copying that out of the wire's buffer
  // would cost more than another receive, it is left in the stream.
  template <Plain T>
  bool read_before(T& frame, const Layout& to, uint64_t nbytes) {
    bool exactly = to.raw() && nbytes > kSmallPayload;
    return read_exactly(&frame, sizeof frame,
                        exactly ? sizeof frame + sizeof(Payload::Length) : SIZE_MAX);
  }
  // Appends until `body` has `size` bytes, so memory grows only with what has arrived.
  bool read(std::string& body, size_t size);
  bool read(Payload& payload);
  bool has_input() const { return in_begin_ < in_end_; }
  // Like `has_input`, but it asks the stream too.
  bool poll_input() { return has_input() || fill(); }

  void queue(std::string_view bytes) { out_ += bytes; }
  // Sends what is queued first. The payload's last bytes may be left queued.
  bool write(Payload& payload);
  bool flush();
  // So much is queued that it should be flushed before more is.
  bool congested() const;

  // A turn moves a bounded amount each way, so that one peer cannot keep a thread.
  void begin_turn();
  void end_turn() { in_budget_ = out_budget_ = 0; }
  // The I/O that this turn stopped to wait for.
  Wants wants() const { return wants_; }
  // This turn stopped reading to wait for a device, so more input would not help.
  bool input_awaits_device() const { return input_awaits_device_; }
  uint64_t bytes_received() const { return received_; }
  uint64_t bytes_sent() const { return sent_; }
  void tidy();

 private:
  struct Carriage;

  bool read_fragments(Payload& payload);
  bool read_trailer(Payload& payload);
  bool read_exactly(void* out, size_t size, size_t read_ahead = SIZE_MAX);
  bool fill(size_t limit = SIZE_MAX);
  size_t receive(std::span<const iovec> runs, bool raw = false);
  // Whether a fragment has bytes to come. If not, the call would block or the payload is cut short.
  bool enter_fragment(Payload& payload);
  bool receive_directly(Payload& payload);
  size_t send(std::span<const iovec> runs);
  size_t send_raw(std::span<const iovec> runs, Payload& payload);
  size_t count_received(size_t moved);
  size_t count_sent(size_t moved);
  // Appends the payload's next bytes to the queue, or fails the payload and appends nothing.
  void queue_from(Payload& payload, size_t nbytes);
  void queue_fragment(Payload& payload);
  bool send_fragment(Payload& payload);
  void cut_short(Payload& payload);
  void queue_staged(Payload& payload);
  // The staged and carried calls also return true for a failed payload, which the caller handles.
  bool read_staged(Payload& payload);
  bool write_staged(Payload& payload);
  void upload_staged(Payload& payload);
  bool finish_uploads(Payload& payload);
  // Null if the payload must be staged, and nothing while the carrier's memory is being allocated.
  std::optional<DeviceCarrier*> carrier_for(const Payload& payload);
  bool read_carried(Payload& payload, DeviceCarrier& carrier);
  bool write_carried(Payload& payload, DeviceCarrier& carrier);
  // Whether the stream has bytes on the host. It fetches any that have arrived on a device.
  bool bring_input_to_host();
  std::shared_ptr<Operation> start_on_device(std::shared_ptr<Gate> gate,
                                             std::function<void()> work);
  // Returns false, as a call that would block does.
  bool await_device() { return !(input_awaits_device_ = true); }
  iovec queued() { return {out_.data() + out_begin_, out_.size() - out_begin_}; }
  size_t dequeue(size_t sent);

  std::unique_ptr<Stream> stream_;
  std::unique_ptr<std::byte[]> in_;
  size_t in_begin_ = 0;
  size_t in_end_ = 0;
  std::string out_;
  size_t out_begin_ = 0;

  int64_t in_budget_ = 0;
  int64_t out_budget_ = 0;
  Wants wants_;
  bool input_awaits_device_ = false;
  std::function<void()> wake_;
  std::shared_ptr<Carriage> carriage_;  // Set once the stream has offered to carry device memory.
  uint64_t received_ = 0;
  uint64_t sent_ = 0;
};

}  // namespace ferry

#pragma once

#include <memory>
#include <string>

#include "base/gate.hpp"
#include "memory/cursor.hpp"
#include "transport/stream.hpp"
#include "wire/codec.hpp"

namespace ferry {

// A user's bytes on their way to or from a stream. If their memory is withdrawn or cannot be
// reached, the rest is sent as zeros or dropped, which keeps the stream in step.
struct Payload {
  enum Fate { kIntact, kWithdrawn, kUnmapped };
  struct Outflow;

  Gate* gate = nullptr;
  Cursor cursor;
  uint64_t left = 0;
  Stream::Options options;
  Fate fate = kIntact;
  Status failure;  // Why it is kUnmapped: a bad raw address, or a device's error.
  std::shared_ptr<Outflow> outflow;

  void fail(Status why) {
    fate = kUnmapped;
    failure = std::move(why);
  }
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
  explicit Wire(std::unique_ptr<Stream> stream);

  Stream& stream() { return *stream_; }
  // What is queued or unread by now still belongs to the old stream.
  void change_to(std::unique_ptr<Stream> stream);

  template <Plain T>
  bool read(T& frame) {
    return read_exactly(&frame, sizeof frame);
  }
  // Appends until `body` has `size` bytes, so memory grows only with what has arrived.
  bool read(std::string& body, size_t size);
  bool read(Payload& payload);
  bool has_input() const { return in_begin_ < in_end_; }

  void queue(std::string_view bytes) { out_ += bytes; }
  // Sends what is queued first. The payload's last bytes may be left queued.
  bool write(Payload& payload);
  bool flush();
  // So much is queued that it should be flushed before more is.
  bool congested() const;

  // A turn moves a bounded amount each way, so that one peer cannot keep a thread.
  void begin_turn();
  void end_turn() { in_budget_ = out_budget_ = 0; }
  // What this turn stopped for.
  Wants wants() const { return wants_; }
  uint64_t bytes_received() const { return received_; }
  uint64_t bytes_sent() const { return sent_; }
  void tidy();

 private:
  bool read_exactly(void* out, size_t size);
  bool fill();
  size_t receive(std::span<const iovec> runs, Stream::Options options);
  bool receive_directly(Payload& payload);
  size_t send(std::span<const iovec> runs, Stream::Options options);
  size_t count_received(size_t moved);
  size_t count_sent(size_t moved);
  bool send_directly(Payload& payload);
  // These four also return true when the payload has failed, for the caller to go on with.
  bool read_staged(Payload& payload);
  bool write_staged(Payload& payload);
  bool read_carried(Payload& payload, DeviceCarrier& carrier);
  bool write_carried(Payload& payload, DeviceCarrier& carrier);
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
  uint64_t received_ = 0;
  uint64_t sent_ = 0;
};

}  // namespace ferry

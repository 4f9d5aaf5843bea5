#pragma once

#include <sys/socket.h>
#include <sys/uio.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/descriptor.hpp"
#include "wire/frames.hpp"

namespace ferry {

struct Wants {
  bool input = false;
  bool output = false;
};

// The same flow of bytes as its stream's, through buffers that are in device memory.
class DeviceCarrier {
 public:
  // Both are empty where the stream would block. What has arrived may be on the host after all.
  virtual Span room_on_device() = 0;
  virtual Span arrived_anywhere() = 0;
  virtual void send_from_room(size_t nbytes) = 0;
  virtual void consume_arrived(size_t nbytes) = 0;

 protected:
  ~DeviceCarrier() = default;
};

// An ordered flow of bytes each way. No call blocks, and one thread calls at a time. A stream whose
// peer is gone throws, once what had arrived has been received.
class Stream {
 public:
  // A stream that another replaces, with the bytes that were still on their way through its wire.
  struct Handover {
    std::unique_ptr<Stream> stream;
    std::string unsent;
    std::string unread;
  };

  // In place of a count: the first byte is unmapped.
  static constexpr size_t kUnmapped = SIZE_MAX;

  explicit Stream(Descriptor socket) : socket_(std::move(socket)) {}
  // Shuts down, because a child that has just been forked may still hold the socket.
  virtual ~Stream() { shutdown(fd(), SHUT_RDWR); }

  int fd() const { return socket_.get(); }
  virtual Transport transport() const = 0;
  virtual void take_over(Handover) {}

  // Both return the bytes moved: 0 if the call would block. `send` copies the bytes that it takes,
  // so that nothing stored there later can reach the peer. `raw`: the addresses may be unmapped.
  virtual size_t send(std::span<const iovec> runs) = 0;
  virtual size_t receive(std::span<const iovec> runs, bool raw) = 0;
  // How many bytes the next `send` is likely to take whole.
  virtual size_t send_hint() = 0;
  // Passes on bytes that `send` accepted and kept. True when there are none left.
  virtual bool drain() { return true; }
  // How many of the bytes that `send` accepted have yet to reach the peer.
  virtual uint64_t undelivered() { return 0; }

  // Null unless it can carry that device's memory without the host.
  virtual DeviceCarrier* carrier_for(Device) { return nullptr; }

  // Called when `fd()` has fired.
  virtual void on_signal() {}
  // The epoll events of `fd()` to sleep on, or nothing if what is wanted is possible already.
  virtual std::optional<uint32_t> prepare_to_sleep(Wants wants) = 0;
  // Called now and then, to give up what only a busy stream needs.
  virtual void tidy() {}

 protected:
  enum Flow { kIntoBuffer, kOutOfBuffer };

  // For streams with a buffer of their own. Returns what `send` and `receive` do.
  static size_t copy_runs(std::span<const iovec> runs, Flow flow, std::span<std::byte> buffer,
                          bool raw = false);

 private:
  Descriptor socket_;
};

}  // namespace ferry

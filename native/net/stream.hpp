#pragma once

#include <sys/socket.h>
#include <sys/uio.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "net/transports.hpp"

namespace ferry {

struct Wants {
  bool input = false;
  bool output = false;
};

// The same flow of bytes as its stream's, through buffers that are in device memory.
class DeviceCarrier {
 public:
  // It needs this much device memory, which it must be given before the calls below.
  virtual uint64_t buffer_bytes() const = 0;
  virtual void use_buffers(Device device, std::shared_ptr<std::byte> memory) = 0;

  // An empty span means that the stream would block. Bytes that arrive may still be on the host.
  virtual Span room_on_device() = 0;
  virtual Span arrived_anywhere() = 0;
  virtual void send_from_room(size_t nbytes) = 0;
  virtual void consume_arrived(size_t nbytes) = 0;
  // `Stream::receive` needs the bytes that have arrived on the host. This gives it a copy of them.
  virtual void replace_arrived(std::span<const std::byte> on_host) = 0;

 protected:
  ~DeviceCarrier() = default;
};

// Words that one end of a local connection stores, and the other loads without asking.
struct SharedWords {
  // The pull that a writer still wants.
  alignas(64) std::atomic<uint64_t> wanted_pull;
  // A sender that withdraws a message and a receiver that pulls it each store their own number
  // before they load the other's, so at least one of them notices.
  alignas(64) std::atomic<uint64_t> withdrawn;       // How many offers this end has withdrawn.
  alignas(64) std::atomic<uint64_t> highest_pulled;  // The highest of the peer's offers pulled.

  // What this end has read of the peer's regions by each copy back end, which the peer cannot see.
  struct Reads {
    std::atomic<uint64_t> count;
    std::atomic<uint64_t> nbytes;
  };
  alignas(64) Reads reads[32];
};

// What a stream between two processes of one host offers beside its bytes.
class SameHost {
 public:
  virtual const LocalPeer& peer() const = 0;
  // Asks the kernel whether the peer is still connected.
  virtual bool peer_is_connected() = 0;
  // Send a descriptor before the frame that needs it, so that it is there when that frame is read.
  virtual bool send_descriptor(const UniqueFd& descriptor) = 0;
  // The oldest descriptor that has arrived. The `UniqueFd` is empty if we had no room for it.
  virtual std::optional<UniqueFd> take_descriptor() = 0;
  // The returned pointers keep the shared words mapped.
  virtual std::shared_ptr<SharedWords> own_words() const = 0;
  virtual std::shared_ptr<SharedWords> peer_words() const = 0;

 protected:
  ~SameHost() = default;
};

class EncryptedStream;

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

  // Returned in place of a byte count when the first byte is unmapped.
  static constexpr size_t kUnmapped = SIZE_MAX;

  Stream(const StreamType& type, UniqueFd socket)
      : type_(type), socket_(std::move(socket)), fd_(socket_.get()) {}
  // Shuts down, because a child that has just been forked may still hold the socket.
  virtual ~Stream() {
    if (socket_) shutdown(fd(), SHUT_RDWR);
  }

  int fd() const { return fd_; }
  const StreamType& type() const { return type_; }
  // Null unless the stream is local.
  virtual SameHost* same_host() { return nullptr; }
  // Null unless its network can read the memory of the peer.
  virtual std::shared_ptr<Fabric> fabric() { return nullptr; }
  virtual void take_over(Handover) {}
  // A stream that will take this one over. Both ends must give the same `key`.
  virtual std::unique_ptr<EncryptedStream> encrypt(Role role, const Digest& key) const;

  // `send` and `receive` return the bytes moved, or 0 if they would block. `send` copies what it
  // takes, so later stores cannot reach the peer. `raw`: the addresses may be unmapped.
  virtual size_t send(std::span<const iovec> runs) = 0;
  virtual size_t receive(std::span<const iovec> runs, bool raw) = 0;
  // Like `send`, for addresses that may be unmapped. Nothing if this stream cannot tell, or if it
  // has sent no byte because one is.
  virtual std::optional<size_t> send_raw(std::span<const iovec>) { return std::nullopt; }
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

  // For a stream that sleeps on the descriptor of the one that it takes over.
  Stream(const StreamType& type, int fd) : type_(type), fd_(fd) {}

  // For streams with a buffer of their own. Returns what `send` and `receive` do.
  static size_t copy_runs(std::span<const iovec> runs, Flow flow, std::span<std::byte> buffer,
                          bool raw = false);

 private:
  const StreamType& type_;
  UniqueFd socket_;
  const int fd_;
};

// A stream whose bytes nobody on their way can read, or change unnoticed.
class EncryptedStream : public Stream {
 public:
  // Call it, and `drain`, until it returns a secret that only the two ends know. Bytes can be sent
  // and received from then on.
  virtual std::optional<Digest> negotiate() = 0;

 protected:
  explicit EncryptedStream(const Stream& base) : Stream(base.type(), base.fd()) {}
};

}  // namespace ferry

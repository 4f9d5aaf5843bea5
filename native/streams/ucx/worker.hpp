#pragma once

#include <array>
#include <span>
#include <string>

#include "device/driver.hpp"
#include "memory/mapping.hpp"
#include "streams/ucx/caller.hpp"

namespace ferry::ucx {

// A UCX worker with one endpoint, which exchanges chunks of bytes with its like, in order.
//
// UCX cannot cancel a send and crashes on memory that has gone, so it only ever sees the buffers
// here. A send ends when the peer has a buffer for it, which bounds what either side holds.
// Chunks are tagged with their receiver's id, as another worker may come to have its port.
class Worker {
 public:
  static constexpr size_t kChunkBytes = 256 * KiB;

  explicit Worker(bool loopback);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { shut_down(); }

  // What the peer needs for `connect`.
  std::string address();
  void connect(const std::string& peer_address);
  bool connected() const { return endpoint_ != nullptr; }
  // Whether the peer's greeting has come, an empty chunk which shows that UCX has a path.
  bool greeted() const { return receives_ > 0; }
  // Why the peer is lost, or null.
  const char* failure() const {
    return failure_ == kOk ? nullptr : library().status_string(failure_);
  }

  // Says whether anything happened.
  bool progress();
  // Has `fd()` fire at the next event. False if UCX wants to be polled instead.
  bool arm();
  int fd() const { return fd_; }

  bool supports(Device device);
  uint64_t buffer_bytes() const { return memory_.nbytes(); }
  // Gives each buffer a twin in `memory`, which has `buffer_bytes()`.
  void use_device(Device device, std::shared_ptr<std::byte> memory);

  // Empty while every buffer is in use.
  Span next_to_fill(bool on_device = false);
  // Sends from the buffer that `next_to_fill` returned last.
  void send(size_t nbytes);
  uint64_t undelivered();

  // Empty if nothing has arrived.
  Span arrived();
  // From now on, what has arrived on the device is given from this copy of it.
  void replace_arrived(std::span<const std::byte> on_host);
  // What comes next is likely to be wanted where these bytes were.
  void consume(size_t nbytes, bool for_device = false);

 private:
  static constexpr size_t kChunks = 8;

  struct Chunk {
    std::byte* data = nullptr;
    bool on_device = false;
    void* request = nullptr;
    size_t begin = 0;
    size_t end = 0;
  };

  Span memory_of(const Chunk& chunk, size_t begin, size_t end) const;
  RequestParams params_for(const Chunk& chunk) const;
  // UCX reaches a device through the calling thread's context.
  std::optional<OnDevice> select_device() const;
  void post_receive(Chunk& chunk);
  void note_start(Chunk& chunk, void* request);
  void note_end(Chunk& chunk, Result result);
  bool sent(Chunk& chunk);
  void abandon();
  void shut_down();

  Caller ucp_;
  std::shared_ptr<void> context_;
  const size_t fabric_devices_;
  Mapping memory_;
  std::optional<bool> supports_cuda_;
  Device device_;
  std::shared_ptr<std::byte> device_memory_;
  void* worker_ = nullptr;
  void* endpoint_ = nullptr;
  int fd_ = -1;
  // UCX holds its address, and may outlive this object: see `abandon`.
  std::unique_ptr<Result> failure_cell_ = std::make_unique<Result>(kOk);
  Result& failure_ = *failure_cell_;
  std::array<Chunk, kChunks> outgoing_, incoming_;
  size_t sends_ = 0;
  size_t receives_ = 0;
};

}  // namespace ferry::ucx

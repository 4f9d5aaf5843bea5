#pragma once

#include "storage/ring_pool.hpp"

namespace ferry {

// The threads and buffers that carry file transfers. Open files share them, and the last one to
// close takes them away.
class Disk {
 public:
  struct Limits {
    bool use_ring = true;
    unsigned ring_depth = 128;
    unsigned waiting_threads = 32;  // They stand in for a ring's depth where there is no ring.
    unsigned threads_wanted = 8;    // Threads that copy for one transfer.
    uint64_t bytes_per_thread = 512 * KiB;
    uint64_t chunk_bytes = cufile::kMaxRequestBytes;

    auto operator<=>(const Limits&) const = default;
  };

  // What bounds a transfer's speed, which decides its `Carrier`.
  enum class Load { kCopying, kWaiting };

  static std::shared_ptr<Disk> shared(const Limits& limits);

  explicit Disk(const Limits& limits);
  // No transfer may be unfinished.
  ~Disk();

  std::optional<std::string> why_no_ring();

  // Starts a transfer on the carrier chosen for it. Nothing moves until the `Launch` is called.
  using Launch = std::function<void()>;
  Launch route(const std::shared_ptr<FileTransfer>& transfer, Inode& inode, bool direct, Load load);

 private:
  struct Watched {
    std::weak_ptr<FileTransfer> transfer;
    Duration stalled;
  };

  unsigned threads_for(const FileTransfer& transfer) const;
  void launch_on_threads(const std::shared_ptr<FileTransfer>& transfer, Workers& workers,
                         unsigned threads_wanted);
  void watch(const std::shared_ptr<FileTransfer>& transfer);
  void keep_time();

  const Limits limits_;
  Bounces bounces_;
  std::atomic<uint64_t> progress_{0};
  Workers copiers_;
  Workers waiters_;
  RingPool rings_;

  std::mutex mutex_;
  std::vector<Watched> watched_;
  Operation stop_;
  std::thread timekeeper_;
};

}  // namespace ferry

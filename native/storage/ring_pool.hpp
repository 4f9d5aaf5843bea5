#pragma once

#include <deque>
#include <thread>

#include "base/waker.hpp"
#include "storage/file_transfer.hpp"
#include "storage/ring.hpp"

namespace ferry {

// Threads, started on first use, that each keep an io_uring full. Transfers take turns by chunk.
class RingPool {
 public:
  explicit RingPool(unsigned depth) : depth_(depth) {}
  // No transfer may be unfinished.
  ~RingPool();

  // Nothing if io_uring works here.
  std::optional<std::string> why_unavailable();
  // Only if it does. More than one hand pays where chunks have to be copied.
  void enlist(std::shared_ptr<FileTransfer> transfer, unsigned hands);

 private:
  struct Hand {
    explicit Hand(unsigned depth) : ring(depth + 1), shares(depth) {}

    Ring ring;
    std::vector<FileTransfer::Share> shares;
    std::vector<FileTransfer::Share*> idle;
    uint64_t bytes_in_flight = 0;
    Waker<bool> bell;
    bool hungry = false;  // It found no work, and waits for the bell. The pool's lock guards this.
    std::thread thread;
  };

  Status add_hand();
  void work(Hand& hand);
  void fill(Hand& hand);
  void drain(Hand& hand);
  std::shared_ptr<FileTransfer> next_in_turn(Hand& hand);

  const unsigned depth_;
  std::atomic<bool> stopped_{false};
  std::mutex mutex_;
  std::vector<std::unique_ptr<Hand>> hands_;
  std::optional<std::string> refusal_;
  std::deque<std::shared_ptr<FileTransfer>> queue_;
};

}  // namespace ferry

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
  // Call it only if io_uring works. More than one thread pays where chunks have to be copied.
  void submit(std::shared_ptr<FileTransfer> transfer, unsigned threads_wanted);

 private:
  struct WorkerThread {
    explicit WorkerThread(unsigned depth) : ring(depth + 1), shares(depth) {}

    Ring ring;
    std::vector<FileTransfer::Share> shares;
    std::vector<FileTransfer::Share*> idle;
    uint64_t bytes_in_flight = 0;
    Waker<bool> wakeup;
    bool hungry = false;  // Found no work, and waits for a wakeup. The pool's lock guards this.
    std::thread thread;
  };

  Status add_thread();
  void work(WorkerThread& worker);
  void fill(WorkerThread& worker);
  void drain(WorkerThread& worker);
  std::shared_ptr<FileTransfer> next_in_turn(WorkerThread& worker);

  const unsigned depth_;
  std::atomic<bool> stopped_{false};
  std::mutex mutex_;
  std::vector<std::unique_ptr<WorkerThread>> threads_wanted_;
  std::optional<std::string> refusal_;
  std::deque<std::shared_ptr<FileTransfer>> queue_;
};

}  // namespace ferry

#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace ferry {

class Job {
 public:
  virtual ~Job() = default;
  // Does a short part of the work, and says whether any is left to start. Threads call it at once.
  virtual bool step() = 0;
};

// A few threads, started on first use, that take turns among jobs.
class Workers {
 public:
  // As many as pay for copying.
  Workers();
  explicit Workers(unsigned width) : width_(width) {}

  // How many threads one job can use to advantage.
  unsigned width() const { return width_; }
  // Puts `threads_wanted` threads to the job. False if there is none to be had: the caller must do
  // it.
  bool submit(const std::shared_ptr<Job>& job, unsigned threads_wanted);
  // Finishes the jobs that are queued.
  void stop();

 private:
  void work();
  std::shared_ptr<Job> take();

  const unsigned width_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<std::shared_ptr<Job>> queue_;
  std::atomic<size_t> queued_{0};
  std::vector<std::thread> threads_;
  size_t busy_ = 0;
  size_t sleeping_ = 0;
  bool stopped_ = false;
};

}  // namespace ferry

#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace ferry {

class Job {
 public:
  virtual ~Job() = default;
  // Does a short part of the work, and says whether any is left to start. Called concurrently.
  virtual bool step() = 0;
};

// A few threads, started on first use, that take turns among jobs.
class Workers {
 public:
  // Uses as many threads as speed up a copy.
  Workers();
  explicit Workers(unsigned width) : width_(width) {}

  // How many threads one job can use to advantage.
  unsigned width() const { return width_; }
  // Runs the job on `threads_wanted` threads. False if no thread is available, and the caller must
  // then run the job itself.
  bool submit(const std::shared_ptr<Job>& job, unsigned threads_wanted);
  // Runs `work` once on one of the threads, or here if there is none. It must not throw.
  void run(std::function<void()> work);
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

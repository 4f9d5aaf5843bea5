#include "base/workers.hpp"

#include <algorithm>

#include "base/status.hpp"
#include "base/threads.hpp"

namespace ferry {

// Memory bandwidth runs out before the cores of a large machine do.
constexpr unsigned kMaxWidth = 8;

Workers::Workers() : width_(std::min(core_count(), kMaxWidth)) {}

bool Workers::submit(const std::shared_ptr<Job>& job, unsigned threads_wanted) {
  std::unique_lock lock(mutex_);
  if (stopped_) return false;
  size_t wanted = std::min<size_t>(width_, busy_ + queue_.size() + threads_wanted);
  attempt([&] {
    threads_.reserve(width_);
    while (threads_.size() < wanted) {
      threads_.push_back(start_thread("ferry-copy", [this] { work(); }));
    }
  });
  if (threads_.empty()) return false;
  queue_.insert(queue_.end(), threads_wanted, job);
  queued_ = queue_.size();
  size_t polling = threads_.size() - busy_ - sleeping_;
  size_t to_wake = std::min(sleeping_, queue_.size() - std::min(polling, queue_.size()));
  lock.unlock();
  while (to_wake-- > 0) arrived_.notify_one();
  return true;
}

void Workers::run(std::function<void()> work) {
  struct Once final : Job {
    bool step() override {
      std::exchange(work, nullptr)();
      return false;
    }
    std::function<void()> work;
  };
  auto job = std::make_shared<Once>();
  job->work = std::move(work);
  if (!submit(job, 1)) job->step();
}

void Workers::stop() {
  {
    std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  arrived_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

std::shared_ptr<Job> Workers::take() {
  for (Instant until = now() + kSpin; queued_ == 0 && now() < until;) relax();
  std::unique_lock lock(mutex_);
  ++sleeping_;
  arrived_.wait(lock, [this] { return stopped_ || !queue_.empty(); });
  --sleeping_;
  if (queue_.empty()) return nullptr;
  std::shared_ptr<Job> job = std::move(queue_.front());
  queue_.pop_front();
  queued_ = queue_.size();
  ++busy_;
  return job;
}

void Workers::work() {
  while (std::shared_ptr<Job> job = take()) {
    bool more = job->step();
    while (more && queued_ == 0) more = job->step();
    if (!more) job.reset();
    std::lock_guard lock(mutex_);
    --busy_;
    if (more) queue_.push_back(std::move(job));
    queued_ = queue_.size();
  }
}

}  // namespace ferry

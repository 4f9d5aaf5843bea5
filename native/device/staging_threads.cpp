#include "device/staging_threads.hpp"

#include <deque>

#include "base/threads.hpp"
#include "base/unique_fd.hpp"

namespace ferry {
namespace {

// Enough to keep the copy engines of several devices busy in both directions.
constexpr size_t kMaxStagingThreads = 16;
constexpr Duration kIdleStagingTime = std::chrono::milliseconds(100);

// A receive may have no engine, so the threads are the process's. They end when they are idle.
class StagingThreads {
 public:
  // Takes the work, unless there is no thread to do it.
  bool add(std::function<void()>& work) {
    std::lock_guard lock(mutex_);
    if (queue_.size() >= threads_ - busy_ && threads_ < kMaxStagingThreads)
      threads_ +=
          attempt([this] { start_thread("ferry-staging", [this] { run(); }).detach(); }).ok();
    if (threads_ == 0) return false;
    queue_.push_back(std::move(work));
    queued_ = queue_.size();
    if (queue_.size() > size_t{polling_}) arrived_.notify_one();
    return true;
  }

 private:
  void run() {
    std::unique_lock lock(mutex_);
    while (arrived_.wait_for(lock, kIdleStagingTime, [this] { return !queue_.empty(); })) {
      std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      queued_ = queue_.size();
      ++busy_;
      lock.unlock();
      std::exchange(work, nullptr)();
      lock.lock();
      --busy_;
      if (!polling_) poll(lock);
    }
    --threads_;
  }

  // A transfer's next step is usually a moment away, so one thread stays awake for it.
  void poll(std::unique_lock<std::mutex>& lock) {
    polling_ = true;
    lock.unlock();
    for (Instant until = now() + kSpin; queued_ == 0 && now() < until;) relax();
    lock.lock();
    polling_ = false;
  }

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<std::function<void()>> queue_;
  std::atomic<size_t> queued_{0};
  size_t threads_ = 0;
  size_t busy_ = 0;
  bool polling_ = false;
};

}  // namespace

void run_on_staging_thread(std::function<void()> work) {
  bool taken = false;
  attempt([&] { taken = per_process<StagingThreads>().add(work); });
  if (!taken) work();
}

std::shared_ptr<Operation> start_staging(std::shared_ptr<Gate> gate, std::function<void()> work) {
  auto ended = std::make_shared<Operation>();
  run_on_staging_thread([ended, gate = std::move(gate), work = std::move(work)]() mutable {
    ended->finish(attempt([&] {
      Gate::Pin pin(gate.get());
      if (gate && !pin) throw Error(Code::kCancelled, "the memory was withdrawn");
      std::exchange(work, nullptr)();
    }));
  });
  return ended;
}

}  // namespace ferry

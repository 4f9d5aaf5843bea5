#include "engine/inbox.hpp"

#include "memory/layout.hpp"

namespace ferry {

constexpr size_t kMaxQueued = 65536;
constexpr uint64_t kMaxQueuedBytes = 64 * MiB;

void Inbox::put(Notification notification) {
  std::unique_lock lock(mutex_);
  if (queue_.size() == kMaxQueued ||
      queued_bytes_ + notification.payload.size() > kMaxQueuedBytes) {
    throw Error(Code::kUnavailable,
                "the owner's notification queue is full: it must call notifications()");
  }
  queued_bytes_ += notification.payload.size();
  queue_.push_back(std::move(notification));
  wake_all(lock);
}

std::vector<Inbox::Notification> Inbox::take_all() {
  std::lock_guard lock(mutex_);
  queued_bytes_ = 0;
  return std::exchange(queue_, {});
}

size_t Inbox::count() {
  std::lock_guard lock(mutex_);
  return queue_.size();
}

std::shared_ptr<Operation> Inbox::arrival() {
  auto operation = std::make_shared<Operation>();
  std::unique_lock lock(mutex_);
  std::erase_if(waiting_, [](const auto& waiter) { return waiter.expired(); });
  waiting_.push_back(operation);
  if (closed_ || !queue_.empty()) wake_all(lock);
  return operation;
}

void Inbox::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  wake_all(lock);
}

void Inbox::wake_all(std::unique_lock<std::mutex>& lock) {
  Status outcome = closed_ ? Status{Code::kClosed, "the engine is closed"} : Status{};
  auto waiting = std::exchange(waiting_, {});
  lock.unlock();
  for (const auto& waiter : waiting) {
    if (auto operation = waiter.lock()) operation->finish(outcome);
  }
}

}  // namespace ferry

#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "base/gate.hpp"

namespace ferry {

// Items that native threads hand to users, who can wait for the next one.
template <class Item>
class ArrivalQueue {
 public:
  ArrivalQueue(size_t max_items, uint64_t max_bytes)
      : max_items_(max_items), max_bytes_(max_bytes) {}

  // False if the queue is full or closed.
  bool put(Item item, uint64_t nbytes = 0) {
    std::unique_lock lock(mutex_);
    if (closed_ || items_.size() == max_items_ || nbytes > max_bytes_ - nbytes_) return false;
    items_.emplace_back(std::move(item), nbytes);
    nbytes_ += nbytes;
    wake_all(lock);
    return true;
  }

  std::optional<Item> take() {
    std::lock_guard lock(mutex_);
    if (items_.empty()) return std::nullopt;
    auto [item, nbytes] = std::move(items_.front());
    items_.pop_front();
    nbytes_ -= nbytes;
    return std::move(item);
  }

  size_t size() {
    std::lock_guard lock(mutex_);
    return items_.size();
  }

  // Ends when there may be something to take, or the queue is closed.
  std::shared_ptr<Operation> arrival() {
    auto operation = std::make_shared<Operation>();
    std::unique_lock lock(mutex_);
    std::erase_if(waiting_, [](const auto& waiter) { return waiter.expired(); });
    waiting_.push_back(operation);
    if (closed_ || !items_.empty()) wake_all(lock);
    return operation;
  }

  // Items that are already queued can still be taken.
  void close() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    wake_all(lock);
  }

 private:
  void wake_all(std::unique_lock<std::mutex>& lock) {
    auto waiting = std::exchange(waiting_, {});
    lock.unlock();
    for (const auto& waiter : waiting) {
      if (auto operation = waiter.lock()) operation->finish({});
    }
  }

  const size_t max_items_;
  const uint64_t max_bytes_;
  std::mutex mutex_;
  std::deque<std::pair<Item, uint64_t>> items_;
  uint64_t nbytes_ = 0;
  std::vector<std::weak_ptr<Operation>> waiting_;
  bool closed_ = false;
};

}  // namespace ferry

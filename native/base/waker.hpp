#pragma once

#include <sys/eventfd.h>

#include <mutex>
#include <vector>

#include "base/status.hpp"
#include "base/unique_fd.hpp"

namespace ferry {

// Hands items to a thread that sleeps on a descriptor, which is readable while there are any.
template <class Item>
class Waker {
 public:
  Waker() : event_(UniqueFd::open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {
    if (!event_) throw_errno("eventfd");
  }

  int fd() const { return event_.get(); }

  void post(Item item) {
    std::unique_lock lock(mutex_);
    if (!event_) return;
    items_.push_back(std::move(item));
    if (items_.size() == 1) eventfd_write(event_.get(), 1);
  }

  std::vector<Item> take() {
    std::lock_guard lock(mutex_);
    eventfd_t count;
    eventfd_read(event_.get(), &count);
    return std::exchange(items_, {});
  }

  // Drops what is posted from now on.
  void close() {
    std::vector<Item> dropped;
    std::lock_guard lock(mutex_);
    event_.reset();
    dropped.swap(items_);
  }

 private:
  std::mutex mutex_;
  UniqueFd event_;
  std::vector<Item> items_;
};

}  // namespace ferry

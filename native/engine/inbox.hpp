#pragma once

#include <memory>
#include <vector>

#include "base/gate.hpp"

namespace ferry {

// The notifications that an owner has not collected yet.
class Inbox {
 public:
  struct Notification {
    uint64_t region_id;
    std::string peer;
    std::string payload;
  };

  // Throws if it is full, so the sender knows.
  void put(Notification notification);
  std::vector<Notification> take_all();
  size_t count();
  // Ends when there is something to take, or fails when the inbox closes.
  std::shared_ptr<Operation> arrival();
  void close();

 private:
  void wake_all(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::vector<Notification> queue_;
  uint64_t queued_bytes_ = 0;
  std::vector<std::weak_ptr<Operation>> waiting_;
  bool closed_ = false;
};

}  // namespace ferry

#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "base/status.hpp"

namespace ferry {

// What a background write and its user's handle have in common.
struct FailureReport {
  Status status;          // Set before the report is listed.
  bool notifies = false;  // The write has a notification of its own.
  std::atomic<bool> seen{false};
  std::atomic<bool> has_handle{true};
};

// The failures of background writes that their user has not been told of. The next call that
// would vouch for those writes, such as a sync, a notification or a close, raises them.
class UnseenFailures {
 public:
  enum class Scope {
    // A write that a close has cancelled is left to its handle, if the user still has that.
    kUsual,
    kWithoutNotification,
    kAll,
  };

  // The parent gets every report too.
  explicit UnseenFailures(std::shared_ptr<UnseenFailures> parent = nullptr)
      : parent_(std::move(parent)) {}

  void add(const std::shared_ptr<FailureReport>& report);
  // The first failure, or success if there is none. All of them then count as seen.
  Status take(Scope scope = Scope::kUsual);
  // The user has given up on every write, those that are still pending too.
  void dismiss();

 private:
  const std::shared_ptr<UnseenFailures> parent_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<FailureReport>> reports_;
  size_t prune_at_ = 16;
  bool dismissed_ = false;
};

}  // namespace ferry

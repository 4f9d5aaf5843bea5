#include "base/failures.hpp"

namespace ferry {

void UnseenFailures::add(const std::shared_ptr<FailureReport>& report) {
  std::lock_guard lock(mutex_);
  if (dismissed_) return;
  if (reports_.size() >= prune_at_) {
    // A report without a handle can only be seen by `take`, so a few such reports stand for all.
    size_t orphans = 0;
    std::erase_if(reports_, [&](const auto& each) {
      return each->seen || (!parent_ && !each->has_handle && ++orphans > 1024);
    });
    prune_at_ = 2 * reports_.size() + 16;
  }
  reports_.push_back(report);
  if (parent_) parent_->add(report);
}

Status UnseenFailures::take(Scope scope) {
  Status first;
  size_t count = 0;
  std::lock_guard lock(mutex_);
  std::erase_if(reports_, [&](const auto& report) {
    if (scope == Scope::kWithoutNotification && report->notifies) return false;
    bool left_to_handle =
        scope != Scope::kAll && report->status.code == Code::kCancelled && report->has_handle;
    if (!report->seen.exchange(true) && !left_to_handle && count++ == 0) first = report->status;
    return true;
  });
  if (count == 0) return {};
  std::string which = count == 1 ? "an earlier operation" : "several earlier operations";
  std::string unnoticed = " failed in the background, unnoticed: ";
  // A background sync passes on the failure of a write, which says so already.
  if (first.cause.find(unnoticed) == std::string::npos) first.cause.insert(0, which + unnoticed);
  return first;
}

void UnseenFailures::dismiss() {
  std::lock_guard lock(mutex_);
  dismissed_ = true;
  for (const auto& report : std::exchange(reports_, {})) report->seen = true;
}

}  // namespace ferry

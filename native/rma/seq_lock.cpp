#include "rma/seq_lock.hpp"

#include <algorithm>

#include "wire/frames.hpp"

namespace ferry {
namespace {

constexpr Duration kHoldTime = std::chrono::seconds(1);
constexpr size_t kMaxHolds = 4096;

std::string checked(std::string description) {
  if (description.size() > kMaxDescriptionBytes) {
    throw Error(Code::kInvalid, "the names and shapes take more than 64 MiB to describe");
  }
  return description;
}

}  // namespace

SeqLock::SeqLock(std::string description) : description_(checked(std::move(description))) {}

uint64_t SeqLock::sequence() {
  std::lock_guard lock(mutex_);
  return sequence_;
}

std::pair<uint64_t, std::string> SeqLock::snapshot() {
  std::lock_guard lock(mutex_);
  return {sequence_, description_};
}

void SeqLock::drop_expired() {
  std::erase_if(holds_, [time = now()](const auto& hold) { return hold.second.expiry < time; });
}

void SeqLock::hold(uint64_t reader) {
  std::lock_guard lock(mutex_);
  if (!holds_.contains(reader)) {
    drop_expired();
    // A reader that gets no hold is still safe. It only has to race with updates.
    if (holds_.size() == kMaxHolds) return;
    holds_[reader].number = holds_so_far_++;
  }
  holds_[reader].expiry = now() + kHoldTime;
}

void SeqLock::release(uint64_t reader) {
  std::lock_guard lock(mutex_);
  holds_.erase(reader);
}

uint64_t SeqLock::holds_so_far() {
  std::lock_guard lock(mutex_);
  return holds_so_far_;
}

bool SeqLock::try_begin_update(uint64_t holds_before) {
  std::lock_guard lock(mutex_);
  drop_expired();
  // After an update that failed there is no whole version to wait for.
  bool held = sequence_ % 2 == 0 && std::ranges::any_of(holds_, [&](const auto& hold) {
                return hold.second.number < holds_before;
              });
  if (!held) sequence_ |= 1;
  return !held;
}

void SeqLock::end_update(std::string description) {
  std::lock_guard lock(mutex_);
  description_ = checked(std::move(description));
  sequence_ = (sequence_ | 1) + 1;
}

}  // namespace ferry

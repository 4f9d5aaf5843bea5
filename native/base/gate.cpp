#include "base/gate.hpp"

#include <deque>

namespace ferry {
namespace {

// A callback may end the next gate of a long chain, so nested ones are queued and do not recurse.
void run_in_turn(std::vector<std::function<void()>> callbacks) {
  thread_local std::deque<std::function<void()>>* waiting = nullptr;
  if (waiting != nullptr) {
    for (auto& callback : callbacks) waiting->push_back(std::move(callback));
    return;
  }
  std::deque queue(std::move_iterator(callbacks.begin()), std::move_iterator(callbacks.end()));
  for (waiting = &queue; !queue.empty(); queue.pop_front()) attempt(queue.front());
  waiting = nullptr;
}

}  // namespace

bool Gate::enter() {
  uint32_t state = state_.load(std::memory_order_relaxed);
  do {
    if (state & kClosed) return false;
  } while (!state_.compare_exchange_weak(state, state + 1, std::memory_order_acquire));
  return true;
}

void Gate::leave() {
  if (state_.fetch_sub(1, std::memory_order_acq_rel) == kClosed + 1) on_unpinned();
}

void Gate::close() {
  if (state_.fetch_or(kClosed, std::memory_order_acq_rel) == 0) on_unpinned();
}

void Gate::lend_to(std::weak_ptr<Borrower> borrower) {
  std::lock_guard lock(mutex_);
  std::erase_if(borrowers_, [](const auto& each) { return each.expired(); });
  borrowers_.push_back(std::move(borrower));
}

void Gate::become_done() {
  for (const auto& each : borrowers_) {
    if (auto borrower = each.lock()) borrower->give_back();
  }
  settle();
  std::vector<std::function<void()>> callbacks;
  {
    std::lock_guard lock(mutex_);
    if (before_done_) attempt(std::exchange(before_done_, nullptr));
    done_.store(true, std::memory_order_release);
    callbacks.swap(callbacks_);
  }
  became_done_.notify_all();
  if (!callbacks.empty()) run_in_turn(std::move(callbacks));
}

bool Gate::wait_until(Instant deadline) {
  if (done()) return true;
  std::unique_lock lock(mutex_);
  return became_done_.wait_until(lock, deadline, [this] { return done(); });
}

void Gate::when_done(std::function<void()> callback) {
  {
    std::lock_guard lock(mutex_);
    if (!done()) {
      callbacks_.push_back(std::move(callback));
      return;
    }
  }
  callback();
}

void Gate::before_done(std::function<void()> callback) {
  std::lock_guard lock(mutex_);
  done() ? callback() : void(before_done_ = std::move(callback));
}

void Operation::report_failure_to(std::shared_ptr<UnseenFailures> failures,
                                  std::shared_ptr<FailureReport> report) {
  failures_ = std::move(failures);
  report_ = std::move(report);
}

bool Operation::finish(Status outcome) {
  if (decided_.exchange(true, std::memory_order_acq_rel)) return false;
  outcome_ = outcome.ok() ? confirm() : std::move(outcome);
  if (failures_ && !outcome_.ok()) {
    attempt([this] {
      report_->status = outcome_;
      failures_->add(report_);
    });
  }
  close();
  return true;
}

}  // namespace ferry

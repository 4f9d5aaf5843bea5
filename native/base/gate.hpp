#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/clock.hpp"
#include "base/failures.hpp"

namespace ferry {

// Guards memory that a user has lent us. A thread touches that memory only while it holds a pin,
// and holds a pin only across work that no peer can prolong. The gate is done once it is closed and
// the last pin is gone: from then on the memory is the user's again.
class Gate {
 public:
  class Pin {
   public:
    explicit Pin(Gate* gate) : gate_(gate != nullptr && gate->enter() ? gate : nullptr) {}
    Pin(const Pin&) = delete;
    Pin& operator=(const Pin&) = delete;
    ~Pin() {
      if (gate_ != nullptr) gate_->leave();
    }
    explicit operator bool() const { return gate_ != nullptr; }

   private:
    Gate* gate_;
  };

  // Hardware that goes on using the memory after the pin under which it was started.
  class Borrower {
   public:
    // Stops the hardware. No peer can delay the call.
    virtual void give_back() = 0;

   protected:
    ~Borrower() = default;
  };

  virtual ~Gate() = default;

  // Call it under a pin. The gate is done only once the borrower, if it still lives, has given
  // back.
  void lend_to(std::weak_ptr<Borrower> borrower);

  bool closed() const { return (state_.load(std::memory_order_acquire) & kClosed) != 0; }
  bool done() const { return done_.load(std::memory_order_acquire); }
  bool wait_until(Instant deadline);
  void wait() { wait_until(now() + kForever); }
  // Runs on the thread that makes the gate done, or here if it is. It must not block.
  void when_done(std::function<void()> callback);
  // Like `when_done`, but for one callback at most, which runs under the gate's lock before anyone
  // can see `done()`.
  void before_done(std::function<void()> callback);

 protected:
  void close();
  // Runs once, after the last pin and before anyone can see `done()`.
  virtual void settle() {}
  // Runs once, after the last pin. A gate whose `settle` may block leaves `become_done` to a thread
  // that can wait.
  virtual void on_unpinned() { become_done(); }
  void become_done();

 private:
  static constexpr uint32_t kClosed = 1u << 31;

  bool enter();
  void leave();

  std::atomic<uint32_t> state_{0};
  std::atomic<bool> done_{false};
  std::mutex mutex_;
  std::condition_variable became_done_;
  std::vector<std::function<void()>> callbacks_;
  std::function<void()> before_done_;
  std::vector<std::weak_ptr<Borrower>> borrowers_;
};

struct Timings;

// Work that ends once, with the first outcome that anyone gives it.
class Operation : public Gate {
 public:
  // Says whether this outcome was the first. A success stands only if `confirm` agrees. Never
  // blocks.
  bool finish(Status outcome);
  // Valid once `done()`.
  const Status& outcome() const { return outcome_; }
  // Lets a waiting thread do the work itself, for as long as that beats sleeping.
  virtual void progress(Instant /*deadline*/) {}

  // Null unless it is a transfer. Valid once `done()`.
  virtual const Timings* timings() const { return nullptr; }

  // For work whose failure its user might never look at. Call it before the work starts.
  void report_failure_to(std::shared_ptr<UnseenFailures> failures,
                         std::shared_ptr<FailureReport> report = std::make_shared<FailureReport>());
  // Null unless `report_failure_to` was called.
  const std::shared_ptr<FailureReport>& report() const { return report_; }
  void mark_seen() {
    if (report_) report_->seen = true;
  }

 protected:
  virtual Status confirm() const { return {}; }

 private:
  std::atomic<bool> decided_{false};
  Status outcome_;
  std::shared_ptr<UnseenFailures> failures_;
  std::shared_ptr<FailureReport> report_;
};

}  // namespace ferry

#pragma once

#include "rma/transfer.hpp"

namespace ferry {

// Several operations as one. It is done only when none of them touches memory any more.
class CompoundOp final : public Operation, public std::enable_shared_from_this<CompoundOp> {
 public:
  // If it `waits_out_timeouts`, a part that times out fails the whole only once the others have
  // ended. A write that is cancelled may still land, and one that has timed out may not.
  explicit CompoundOp(bool waits_out_timeouts = false) : waits_out_timeouts_(waits_out_timeouts) {}

  // Take `pin` on the whole before the part starts, so that none starts after a cancel has
  // returned. Ending the whole cancels the part. If the part `decides`, its failure ends the whole.
  void add(const std::shared_ptr<Operation>& part, std::shared_ptr<Pin> pin, bool decides = true);
  // No more parts will come. With a failure, the whole ends now.
  void seal(Status outcome = {}) { count_down(std::move(outcome)); }

  // The first transfer among its parts and theirs. Null until one has started.
  std::shared_ptr<Transfer> first_transfer();

  // Valid once done. Until then, bytes that its parts have sent may still land in their owner.
  Instant lands_until() const { return lands_until_; }

  void progress(Instant deadline) override;
  const Timings* timings() const override { return &timings_; }

 private:
  std::vector<std::shared_ptr<Operation>> parts();
  void note_end(const Operation& part, bool decides);
  void count_down(Status outcome);
  void cancel_parts();
  void settle() override;

  const bool waits_out_timeouts_;
  std::mutex mutex_;
  Status timeout_;
  Instant lands_until_;
  std::vector<std::shared_ptr<Operation>> parts_;
  std::shared_ptr<Transfer> first_transfer_;
  std::atomic<size_t> unfinished_{1};  // The parts that are under way, and the seal.
  Timings timings_;
};

}  // namespace ferry

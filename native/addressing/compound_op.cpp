#include "addressing/compound_op.hpp"

namespace ferry {

void CompoundOp::add(const std::shared_ptr<Operation>& part, std::shared_ptr<Pin> pin,
                     bool decides) {
  timings_.begin();
  auto* inner = dynamic_cast<CompoundOp*>(part.get());
  auto transfer = inner ? inner->first_transfer() : std::dynamic_pointer_cast<Transfer>(part);
  {
    std::lock_guard lock(mutex_);
    parts_.push_back(part);
    if (!first_transfer_) first_transfer_ = std::move(transfer);
  }
  ++unfinished_;
  part->when_done([self = shared_from_this(), part, pin = std::move(pin), decides]() mutable {
    self->note_end(*part, decides);
    // Only now has the whole reported the failure, and no notification may slip through between.
    part->mark_seen();
    pin.reset();
  });
  if (closed()) cancel_parts();
}

std::shared_ptr<Transfer> CompoundOp::first_transfer() {
  std::lock_guard lock(mutex_);
  return first_transfer_;
}

void CompoundOp::progress(Instant deadline) {
  if (closed()) cancel_parts();
  for (const auto& part : parts()) {
    if (!part->done() && now() < deadline) part->progress(deadline);
  }
}

std::vector<std::shared_ptr<Operation>> CompoundOp::parts() {
  std::lock_guard lock(mutex_);
  return parts_;
}

void CompoundOp::note_end(const Operation& part, bool decides) {
  if (!part.outcome().ok()) {
    std::lock_guard lock(mutex_);
    if (auto* inner = dynamic_cast<const CompoundOp*>(&part))
      lands_until_ = std::max(lands_until_, inner->lands_until());
    if (auto* sent = dynamic_cast<const RemoteOp*>(&part))
      lands_until_ = std::max(lands_until_, sent->lands_until());
    if (decides && waits_out_timeouts_ && part.outcome().code == Code::kTimeout) {
      timeout_ = part.outcome();
      decides = false;
    }
  }
  count_down(decides ? part.outcome() : Status{});
}

void CompoundOp::count_down(Status outcome) {
  bool failed = !outcome.ok();
  if (!failed && --unfinished_ > 0) return;
  if (!failed) outcome = timeout_;
  // Every cancelled part comes here, and one pass over the parts is enough.
  if (finish(std::move(outcome)) && failed) cancel_parts();
}

void CompoundOp::cancel_parts() {
  for (const auto& part : parts()) {
    part->finish({Code::kCancelled, "its batch has ended"});
    if (auto* inner = dynamic_cast<CompoundOp*>(part.get())) inner->cancel_parts();
  }
}

void CompoundOp::settle() {
  timings_.end();
  std::vector<std::shared_ptr<Operation>> ended;
  std::lock_guard lock(mutex_);
  ended.swap(parts_);
}

}  // namespace ferry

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
    self->count_down(decides ? part->outcome() : Status{});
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

void CompoundOp::count_down(Status outcome) {
  bool failed = !outcome.ok();
  if (!failed && --unfinished_ > 0) return;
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

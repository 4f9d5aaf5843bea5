#include "storage/write_order.hpp"

namespace ferry {
namespace {

constexpr size_t kFewStretches = 16;

std::shared_ptr<Gate> if_pending(const std::weak_ptr<Gate>& weak) {
  std::shared_ptr<Gate> gate = weak.lock();
  return gate && !gate->done() ? gate : nullptr;
}

std::shared_ptr<Gate> after_all(const std::vector<std::shared_ptr<Gate>>& gates) {
  struct Countdown : Operation {
    std::atomic<size_t> left;
  };
  auto all = std::make_shared<Countdown>();
  all->left = gates.size();
  for (const auto& gate : gates) {
    gate->when_done([all] {
      if (--all->left == 0) all->finish({});
    });
  }
  return all;
}

}  // namespace

std::shared_ptr<Gate> WriteOrder::admit(const std::shared_ptr<Gate>& write, Extent span) {
  std::lock_guard lock(mutex_);
  prune();
  uint64_t end = span.offset + span.length;
  split_at(end);
  std::vector<std::shared_ptr<Gate>> earlier;
  for (auto each = split_at(span.offset); each != stretches_.end() && each->first < end; ++each) {
    if (auto gate = if_pending(each->second.clear)) earlier.push_back(std::move(gate));
  }
  std::shared_ptr<Gate> turn = earlier.empty() ? nullptr : after_all(earlier);
  // A write that is cancelled while it waits must not let later ones overtake those before it.
  Stretch stretch{end, turn ? after_all({turn, write}) : write};
  auto placed = stretches_.insert_or_assign(span.offset, std::move(stretch)).first;
  stretches_.erase(std::next(placed), stretches_.lower_bound(end));
  return turn;
}

// Returns the first stretch from there on.
WriteOrder::Stretches::iterator WriteOrder::split_at(uint64_t offset) {
  auto next = stretches_.lower_bound(offset);
  if (next == stretches_.begin()) return next;
  Stretch& before = std::prev(next)->second;
  if (before.end <= offset) return next;
  next = stretches_.emplace_hint(next, offset, before);
  before.end = offset;
  return next;
}

void WriteOrder::prune() {
  if (stretches_.size() < prune_at_) return;
  std::erase_if(stretches_, [](const auto& each) { return !if_pending(each.second.clear); });
  prune_at_ = 2 * stretches_.size() + kFewStretches;
}

}  // namespace ferry

#include "device/registered_memory.hpp"

#include <map>

namespace ferry {
namespace {

// A region may list a million small blocks, which would not repay a registration each.
constexpr uint64_t kMinRegisteredBytes = 64 * KiB;

struct RegisteredRanges {
  std::mutex mutex;
  std::map<const std::byte*, std::shared_ptr<RegisteredMemory::Range>> by_end;
};

}  // namespace

bool RegisteredMemory::Range::add_to_library(const std::function<void()>& add,
                                             std::function<void()> remove) {
  std::call_once(tried_, [&] {
    if (attempt(add).ok()) remove_ = std::move(remove);
  });
  return remove_ != nullptr;
}

std::shared_ptr<RegisteredMemory::Range> RegisteredMemory::range_holding(const void* memory,
                                                                         uint64_t nbytes) {
  auto* first = static_cast<const std::byte*>(memory);
  RegisteredRanges& all = per_process<RegisteredRanges>();
  std::lock_guard lock(all.mutex);
  auto found = all.by_end.lower_bound(first + nbytes);
  return found != all.by_end.end() && found->second->base <= first ? found->second : nullptr;
}

RegisteredMemory::RegisteredMemory(const Layout& layout) {
  if (layout.nbytes() < kMinRegisteredBytes) return;
  RegisteredRanges& all = per_process<RegisteredRanges>();
  std::lock_guard lock(all.mutex);
  for (size_t i = 0; i < layout.size(); ++i) {
    const Span& span = layout[i];
    if (!span.axes.empty() || span.nbytes < kMinRegisteredBytes) continue;
    auto next = all.by_end.upper_bound(span.base);
    if (next != all.by_end.end() && next->second->base < span.base + span.nbytes) continue;
    all.by_end[span.base + span.nbytes] = ranges_.emplace_back(std::make_shared<Range>(span));
  }
}

void RegisteredMemory::end() {
  if (generation_.inherited()) return;
  // A second caller must not return before the first has finished.
  std::lock_guard ending(mutex_);
  for (const std::shared_ptr<Range>& range : std::exchange(ranges_, {})) {
    range->close();
    range->wait();
    if (range->remove_) attempt(range->remove_);
    RegisteredRanges& all = per_process<RegisteredRanges>();
    std::lock_guard lock(all.mutex);
    all.by_end.erase(range->base + range->nbytes);
  }
}

}  // namespace ferry

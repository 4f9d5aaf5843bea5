#include "storage/bounces.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>

namespace ferry {

constexpr uint64_t kMinBytes = 32 * KiB;

Bounces::Buffer Bounces::take(uint64_t nbytes) {
  uint64_t size = std::bit_ceil(std::max(nbytes, kMinBytes));
  std::lock_guard lock(mutex_);
  std::vector<std::byte*>& idle = idle_[size];
  if (idle.empty()) {
    // With room for every buffer of this size, giving one back cannot throw.
    idle.reserve(idle.capacity() + kHugePage / size);
    std::byte* page = pages_.emplace_back(Mapping::anonymous(kHugePage)).data();
    madvise(page, kHugePage, MADV_HUGEPAGE);
    madvise(page, kHugePage, MADV_DONTFORK);
    for (uint64_t at = 0; at < kHugePage; at += size) idle.push_back(page + at);
  }
  Buffer buffer(idle.back(), {this, size});
  idle.pop_back();
  return buffer;
}

void Bounces::GiveBack::operator()(std::byte* buffer) const {
  std::lock_guard lock(pool->mutex_);
  pool->idle_[size].push_back(buffer);
}

}  // namespace ferry

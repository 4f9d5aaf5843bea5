#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "memory/allocate.hpp"
#include "memory/segment.hpp"

namespace ferry {
namespace {

// Each segment costs a descriptor, so small arrays share one.
constexpr uint64_t kOwnSegmentBytes = 4 * MiB;
constexpr uint64_t kSlabBytes = 32 * MiB;
constexpr uint64_t kAlignment = 64;

class Slab {
 public:
  std::byte* take(uint64_t nbytes) {
    std::lock_guard lock(mutex_);
    auto gap = std::ranges::find_if(gaps_, [&](const auto& gap) { return gap.second >= nbytes; });
    if (gap == gaps_.end()) return nullptr;
    auto [offset, length] = *gap;
    gaps_.erase(gap);
    if (length > nbytes) gaps_[offset + nbytes] = length - nbytes;
    segment_->prepare(offset + nbytes);
    return segment_->data() + offset;
  }

  void give_back(std::byte* block, uint64_t nbytes) {
    if (birthplace_.inherited()) return;
    std::lock_guard lock(mutex_);
    auto gap = gaps_.emplace(segment_->offset_of(block), nbytes).first;
    absorb_next(gap);
    if (gap != gaps_.begin()) absorb_next(std::prev(gap));
  }

 private:
  using Gaps = std::map<uint64_t, uint64_t>;

  void absorb_next(Gaps::iterator gap) {
    auto next = std::next(gap);
    if (next == gaps_.end() || gap->first + gap->second != next->first) return;
    gap->second += next->second;
    gaps_.erase(next);
  }

  Birthplace birthplace_;
  std::shared_ptr<Segment> segment_ = Segment::create(kSlabBytes);
  std::mutex mutex_;
  Gaps gaps_{{0, kSlabBytes}};
};

struct Slabs {
  std::mutex mutex;
  std::vector<std::weak_ptr<Slab>> all;
};

std::shared_ptr<std::byte> take_from(const std::shared_ptr<Slab>& slab, uint64_t nbytes) {
  std::byte* block = slab ? slab->take(nbytes) : nullptr;
  if (block == nullptr) return nullptr;
  return {block, [slab, nbytes](std::byte* block) { slab->give_back(block, nbytes); }};
}

}  // namespace

std::shared_ptr<std::byte> allocate_shared(uint64_t nbytes) {
  if (nbytes >= kOwnSegmentBytes) {
    std::shared_ptr<Segment> segment = Segment::create(nbytes);
    segment->prepare(nbytes);
    return {segment, segment->data()};
  }
  nbytes = round_up(std::max<uint64_t>(nbytes, 1), kAlignment);
  Slabs& slabs = per_process<Slabs>();
  std::lock_guard lock(slabs.mutex);
  std::erase_if(slabs.all, [](const auto& slab) { return slab.expired(); });
  for (const auto& slab : slabs.all) {
    if (auto block = take_from(slab.lock(), nbytes)) return block;
  }
  auto slab = std::make_shared<Slab>();
  slabs.all.push_back(slab);
  return take_from(slab, nbytes);
}

}  // namespace ferry

#include <algorithm>
#include <map>
#include <set>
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
  Slab() { add_gap(0, kSlabBytes); }

  std::byte* take(uint64_t nbytes) {
    std::lock_guard lock(mutex_);
    auto smallest = by_length_.lower_bound({nbytes, 0});
    if (smallest == by_length_.end()) return nullptr;
    auto [length, offset] = *smallest;
    remove_gap(offset);
    if (length > nbytes) add_gap(offset + nbytes, length - nbytes);
    segment_->prepare(offset + nbytes);
    return segment_->data() + offset;
  }

  void give_back(std::byte* block, uint64_t nbytes) {
    if (birthplace_.inherited()) return;
    std::lock_guard lock(mutex_);
    uint64_t offset = segment_->offset_of(block);
    if (gaps_.contains(offset + nbytes)) nbytes += remove_gap(offset + nbytes);
    if (auto after = gaps_.lower_bound(offset); after != gaps_.begin()) {
      auto [start, length] = *std::prev(after);
      if (start + length == offset) nbytes += remove_gap(offset = start);
    }
    add_gap(offset, nbytes);
  }

 private:
  void add_gap(uint64_t offset, uint64_t length) {
    gaps_[offset] = length;
    by_length_.emplace(length, offset);
  }

  uint64_t remove_gap(uint64_t offset) {
    uint64_t length = gaps_.extract(offset).mapped();
    by_length_.erase({length, offset});
    return length;
  }

  Birthplace birthplace_;
  std::shared_ptr<Segment> segment_ = Segment::create(kSlabBytes);
  std::mutex mutex_;
  std::map<uint64_t, uint64_t> gaps_;                  // Lengths, by offset.
  std::set<std::pair<uint64_t, uint64_t>> by_length_;  // The same, the other way round.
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

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "memory/allocate.hpp"
#include "memory/fork_watch.hpp"
#include "memory/segment.hpp"

namespace ferry {
namespace {

// Large blocks lie on huge pages of their own, which go back to the system with them.
constexpr uint64_t kLargeBytes = 4 * MiB;
constexpr uint64_t kSmallSlabBytes = 32 * MiB;
constexpr uint64_t kAlignment = 64;
// Each slab costs a descriptor. Past this many, each new one is a fraction of all the memory in
// use, so that their number grows only with its logarithm.
constexpr size_t kFewSlabs = 48;

// A segment that is cut into blocks. The fork lock guards it, and so a child never sees it change.
class Slab {
 public:
  Slab(uint64_t nbytes, bool large, std::shared_ptr<ForkWatch> watch)
      : segment_(Segment::create(nbytes)), large_(large), watch_(std::move(watch)) {
    add_gap(0, nbytes);
  }

  Segment& segment() const { return *segment_; }
  bool large() const { return large_; }
  bool inherited() const { return generation_.inherited(); }
  uint64_t used() const { return used_; }

  std::optional<uint64_t> take(uint64_t nbytes) {
    auto smallest = by_length_.lower_bound({nbytes, 0});
    if (smallest == by_length_.end()) return std::nullopt;
    auto [length, offset] = *smallest;
    remove_gap(offset);
    if (length > nbytes) add_gap(offset + nbytes, length - nbytes);
    used_ += nbytes;
    return offset;
  }

  // A child that was forked since the block was taken shares it, and may still be using it.
  void give_back(Extent block, bool forked) {
    used_ -= block.length;
    forked ? lent_.push_back(block) : reuse(block);
  }

  bool has_lent() const { return !lent_.empty(); }
  void reclaim() {
    for (Extent block : std::exchange(lent_, {})) {
      discard(block);
      reuse(block);
    }
  }

  void discard(Extent block) {
    if (large_) segment_->discard(block);
  }

 private:
  void reuse(Extent block) {
    auto [offset, nbytes] = block;
    if (gaps_.contains(offset + nbytes)) nbytes += remove_gap(offset + nbytes);
    if (auto after = gaps_.lower_bound(offset); after != gaps_.begin()) {
      auto [start, length] = *std::prev(after);
      if (start + length == offset) nbytes += remove_gap(offset = start);
    }
    add_gap(offset, nbytes);
  }

  void add_gap(uint64_t offset, uint64_t length) {
    gaps_[offset] = length;
    by_length_.emplace(length, offset);
  }

  uint64_t remove_gap(uint64_t offset) {
    uint64_t length = gaps_.extract(offset).mapped();
    by_length_.erase({length, offset});
    return length;
  }

  ForkGeneration generation_;
  const std::shared_ptr<Segment> segment_;
  const bool large_;
  const std::shared_ptr<ForkWatch> watch_;
  uint64_t used_ = 0;
  std::map<uint64_t, uint64_t> gaps_;                  // Lengths, by offset.
  std::set<std::pair<uint64_t, uint64_t>> by_length_;  // The same gaps, as (length, offset).
  std::vector<Extent> lent_;
};

// The fork lock guards this list of slabs.
struct Slabs {
  std::vector<std::shared_ptr<Slab>> living() {
    std::vector<std::shared_ptr<Slab>> found;
    std::erase_if(all, [&](const auto& each) {
      auto slab = each.lock();
      if (slab) found.push_back(slab);
      return !slab;
    });
    return found;
  }

  std::vector<std::weak_ptr<Slab>> all;
  std::weak_ptr<ForkWatch> watch;
};

std::pair<std::shared_ptr<Slab>, uint64_t> take_block(uint64_t nbytes, bool large) {
  Slabs& slabs = per_process<Slabs>();
  uint64_t used = 0;
  for (const auto& slab : slabs.living()) {
    used += slab->used();
    if (slab->large() != large) continue;
    if (auto offset = slab->take(nbytes)) return {slab, *offset};
  }
  uint64_t capacity = large ? nbytes : kSmallSlabBytes;
  if (slabs.all.size() >= kFewSlabs) capacity = std::max(capacity, round_up(used / 4, kHugePage));
  std::shared_ptr<ForkWatch> watch = slabs.watch.lock();
  if (!watch) slabs.watch = watch = std::make_shared<ForkWatch>();
  auto slab = std::make_shared<Slab>(capacity, large, watch);
  slabs.all.push_back(slab);
  return {slab, *slab->take(nbytes)};
}

}  // namespace

std::shared_ptr<std::byte> allocate_shared(uint64_t nbytes) {
  bool large = nbytes >= kLargeBytes;
  if (large) require_fits_in_memory(nbytes);
  uint64_t length = round_up(std::max<uint64_t>(nbytes, 1), large ? kHugePage : kAlignment);
  std::optional<UniqueFd::ForkLock> no_fork(std::in_place);
  auto [slab, offset] = take_block(length, large);
  uint64_t children = children_forked();
  no_fork.reset();
  auto give_back = [slab = slab, block = Extent{offset, length}, children](std::byte*) {
    if (slab->inherited()) return;
    // Decided without the lock, because discarding takes long. A child that is forked from now on
    // gets no array on this block.
    bool forked = children_forked() != children;
    if (!forked) slab->discard(block);
    UniqueFd::ForkLock no_fork;
    slab->give_back(block, forked);
  };
  std::shared_ptr<std::byte> block(slab->segment().data() + offset, std::move(give_back));
  slab->segment().prepare({offset, large ? nbytes / kHugePage * kHugePage : length});
  return block;
}

void reclaim_shared() {
  std::vector<std::shared_ptr<Slab>> living;  // Outlives the lock, since freeing one takes long.
  UniqueFd::ForkLock no_fork;
  Slabs& slabs = per_process<Slabs>();
  living = slabs.living();
  if (std::ranges::none_of(living, &Slab::has_lent) || !slabs.watch.lock()->children_are_gone())
    return;
  for (const auto& slab : living) slab->reclaim();
}

}  // namespace ferry

#include "memory/plan.hpp"

#include <algorithm>
#include <bit>

#include "base/status.hpp"

namespace ferry {
namespace {

std::optional<uint64_t> overlap_by_sorting(const std::vector<Plan::Block>& blocks) {
  std::vector<Extent> extents;
  extents.reserve(blocks.size());
  for (const Plan::Block& block : blocks) extents.push_back({block.to, block.length});
  std::ranges::sort(extents, {}, &Extent::offset);
  for (size_t i = 1; i < extents.size(); ++i) {
    if (extents[i].offset - extents[i - 1].offset < extents[i - 1].length) {
      return extents[i].offset;
    }
  }
  return std::nullopt;
}

std::optional<uint64_t> overlap_by_marking(const std::vector<Plan::Block>& blocks, int cell_bits,
                                           uint64_t cells) {
  std::vector<bool> taken(cells);
  for (const Plan::Block& block : blocks) {
    uint64_t end = (block.to + block.length) >> cell_bits;
    for (uint64_t cell = block.to >> cell_bits; cell < end; ++cell) {
      if (taken[cell]) return cell << cell_bits;
      taken[cell] = true;
    }
  }
  return std::nullopt;
}

}  // namespace

void Plan::add(Block block) {
  if (block.length == 0) return;
  if (__builtin_add_overflow(nbytes_, block.length, &nbytes_)) {
    throw Error(Code::kInvalid, "the blocks are too large");
  }
  if (!blocks_.empty()) {
    Block& last = blocks_.back();
    if (last.from + last.length == block.from && last.to + last.length == block.to) {
      last.length += block.length;
      return;
    }
  }
  blocks_.push_back(block);
}

std::optional<uint64_t> Plan::find_overlap() const {
  bool ascending = true;
  uint64_t end = 0, alignment = 0;
  for (const Block& block : blocks_) {
    ascending &= block.to >= end;
    end = std::max(end, block.to + block.length);
    alignment |= block.to | block.length;
  }
  if (ascending) return std::nullopt;
  // The pages of a cache lie on a coarse grid, where a bitmap takes linear time.
  int cell_bits = std::countr_zero(alignment);
  uint64_t cells = end >> cell_bits;
  if (cells <= 1024 * blocks_.size() && nbytes_ >> cell_bits <= 16 * blocks_.size()) {
    return overlap_by_marking(blocks_, cell_bits, cells);
  }
  return overlap_by_sorting(blocks_);
}

void Plan::next_chunk(Piece& piece, uint64_t max_bytes, size_t max_blocks) {
  piece.from.clear();
  piece.to.clear();
  piece.nbytes = 0;
  while (!exhausted() && piece.nbytes < max_bytes && piece.from.size() < max_blocks) {
    const Block& block = blocks_[next_];
    uint64_t length = std::min(block.length - issued_of_next_, max_bytes - piece.nbytes);
    piece.from.push_back({block.from + issued_of_next_, length});
    piece.to.push_back({block.to + issued_of_next_, length});
    piece.nbytes += length;
    issued_of_next_ += length;
    if (issued_of_next_ == block.length) {
      ++next_;
      issued_of_next_ = 0;
    }
  }
}

}  // namespace ferry

#include "addressing/block_list.hpp"

#include "addressing/address_batch.hpp"

namespace ferry {

BlockList::BlockList(std::vector<Row> rows) : rows_(std::move(rows)) {
  ends_.reserve(rows_.size());
  for (const Row& row : rows_) {
    if (row.count == 0 || row.stride < row.first.length) {
      throw Error(Code::kInvalid,
                  "a strided row needs a count above 0, and a stride of at least its length");
    }
    uint64_t reach = 0;
    if (__builtin_mul_overflow(row.stride, row.count - 1, &reach) ||
        (row.first.address | row.stride | row.count | reach | size_) >= kAddressLimit) {
      throw Error(Code::kInvalid, "a row of blocks lies outside the address space");
    }
    ends_.push_back(size_ += row.count);
  }
}

BlockList::Block BlockList::at(uint64_t index) const {
  if (index >= size_) {
    throw Error(Code::kInvalid, "the index " + std::to_string(static_cast<int64_t>(index)) +
                                    " lies outside the list of " + std::to_string(size_));
  }
  if (size_ == rows_.size()) return rows_[index].first;
  size_t number = std::ranges::upper_bound(ends_, index) - ends_.begin();
  const Row& row = rows_[number];
  Block block = row.first;
  block.address += (index - (ends_[number] - row.count)) * row.stride;
  return block;
}

}  // namespace ferry

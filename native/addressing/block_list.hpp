#pragma once

#include <cstdint>
#include <vector>

namespace ferry {

// Numbered blocks of one side, such as the pages of a cache, from which batches are picked.
class BlockList {
 public:
  struct Block {
    uint64_t address;
    uint64_t length;
    uint64_t tag;  // The caller's own.
  };
  // `count` blocks that start `stride` bytes apart.
  struct Row {
    Block first;
    uint64_t stride;
    uint64_t count;
  };

  explicit BlockList(std::vector<Row> rows);

  uint64_t size() const { return size_; }
  // Throws if there is no such block.
  Block at(uint64_t index) const;

 private:
  std::vector<Row> rows_;
  std::vector<uint64_t> ends_;  // For each row, the count of the blocks up to its end.
  uint64_t size_ = 0;
};

}  // namespace ferry

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "memory/cursor.hpp"

namespace ferry {

// The part of a plan that one thread or one request takes. Both sides have `nbytes` in all.
struct Piece {
  std::vector<Extent> from;
  std::vector<Extent> to;
  uint64_t nbytes = 0;
};

// Which bytes of one layout go where in another. It is handed out in pieces, front to back.
class Plan {
 public:
  struct Block {
    uint64_t from;
    uint64_t to;
    uint64_t length;
  };

  void reserve(size_t count) { blocks_.reserve(count); }
  // Merges `block` into the last block if it continues both that block's source and destination.
  void add(Block block);

  uint64_t nbytes() const { return nbytes_; }
  std::span<const Block> blocks() const { return blocks_; }
  size_t block_count() const { return blocks_.size(); }
  // A destination offset that two blocks have in common.
  std::optional<uint64_t> find_overlap() const;

  void next_chunk(Piece& piece, uint64_t max_bytes, size_t max_blocks);
  bool exhausted() const { return next_ == blocks_.size(); }
  void rewind() { next_ = issued_of_next_ = 0; }

 private:
  std::vector<Block> blocks_;
  uint64_t nbytes_ = 0;
  size_t next_ = 0;
  uint64_t issued_of_next_ = 0;
};

}  // namespace ferry

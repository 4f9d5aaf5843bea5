#pragma once

#include <span>
#include <vector>

#include "memory/transfer_request.hpp"

namespace ferry {

// No process has an address this high, and the sum of two numbers below it does not overflow.
inline constexpr uint64_t kAddressLimit = uint64_t{1} << 62;

struct AddressBlock {
  uint64_t local;
  uint64_t remote;
  uint64_t length;
};

// Blocks to move between local addresses and a peer's. None is empty, and no two have a byte of
// destination in common.
class AddressBatch {
 public:
  // Where destinations overlap, the last block wins.
  AddressBatch(Direction direction, std::vector<AddressBlock> blocks);

  Direction direction() const { return direction_; }
  std::span<const AddressBlock> blocks() const { return blocks_; }
  // Its blocks as they were given. One that a later block covers must be valid too.
  std::span<const AddressBlock> given() const {
    return overlapping_.empty() ? blocks_ : overlapping_;
  }
  uint64_t nbytes() const { return nbytes_; }

 private:
  Direction direction_;
  std::vector<AddressBlock> blocks_;
  std::vector<AddressBlock> overlapping_;
  uint64_t nbytes_ = 0;
};

// A layout that holds the local side of some blocks. It asks the drivers where the memory is.
class LocalMemory {
 public:
  explicit LocalMemory(std::span<const AddressBlock> blocks);

  Layout layout;
  // Call it for each of the blocks, in their order.
  uint64_t next_offset(const AddressBlock& block);

 private:
  bool try_one_span(std::span<const AddressBlock> blocks);

  bool one_span_;
  uint64_t position_ = 0;  // The address of the one span, or else the next block's offset.
};

}  // namespace ferry

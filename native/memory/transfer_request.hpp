#pragma once

#include <optional>
#include <span>

#include "memory/plan.hpp"

namespace ferry {

enum class Direction { kRead, kWrite };

// What a user has asked to be moved between local memory and something of a known size. Making one
// checks all of it, so a bad request throws before any byte moves.
struct TransferRequest {
  // Offsets are signed, as the user gave them. One length stands for all.
  struct Blocks {
    std::span<const int64_t> local_offsets;
    std::span<const int64_t> remote_offsets;
    std::span<const int64_t> lengths;
  };

  static void check_range(int64_t offset, uint64_t nbytes, uint64_t remote_size,
                          const char* what = "region");
  static TransferRequest of_range(Direction direction, Layout local, int64_t offset,
                                  uint64_t remote_size, const char* what = "region");
  static TransferRequest of_blocks(Direction direction, Layout local, const Blocks& blocks,
                                   uint64_t remote_size, const char* what = "region");

  // Tells autograd which of the local tensors a read changes.
  void note_written() const;

  Direction direction = Direction::kWrite;
  Layout local;
  Plan plan;
};

}  // namespace ferry

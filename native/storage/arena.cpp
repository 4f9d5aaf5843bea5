#include "storage/arena.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "memory/mapping.hpp"

namespace ferry {

std::vector<std::shared_ptr<std::byte>> allocate_side_by_side(std::span<const uint64_t> sizes) {
  const uint64_t page = getpagesize();
  uint64_t total = 0;
  for (uint64_t size : sizes) {
    require_fits_in_memory(size);
    total += round_up(size, page);
  }
  require_fits_in_memory(total);
  auto arena = std::make_shared<Mapping>(Mapping::anonymous(std::max(total, page)));
  madvise(arena->data(), arena->nbytes(), MADV_HUGEPAGE);

  std::vector<std::shared_ptr<std::byte>> blocks;
  std::byte* next = arena->data();
  for (uint64_t size : sizes) {
    // Unmapping a block would split the mapping, and a process may have only so many.
    blocks.emplace_back(next, [arena, length = round_up(size, page)](std::byte* block) {
      madvise(block, length, MADV_DONTNEED);
    });
    next += round_up(size, page);
  }
  return blocks;
}

}  // namespace ferry

#pragma once

#include <span>

#include "memory/cursor.hpp"
#include "storage/inode.hpp"

namespace ferry {

// Whether the page cache holds most of these ranges, judged from a sample of their pages. Nothing
// if the kernel does not tell.
std::optional<bool> mostly_cached(const Inode& inode, std::span<const Extent> ranges,
                                  uint64_t nbytes);

}  // namespace ferry

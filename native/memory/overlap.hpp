#pragma once

#include "memory/plan.hpp"

namespace ferry {

// Whether the two layouts have a byte of memory in common.
bool overlap(const Layout& one, const Layout& other);
// Whether these blocks change a byte that they also read. A byte copied onto itself is no change.
bool overwrites_source(const Layout& to, const Layout& from, std::span<const Plan::Block> blocks);

}  // namespace ferry

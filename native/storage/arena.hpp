#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace ferry {

// Uninitialised blocks that start on a page each and lie side by side on huge pages. Apart, each
// would end in small pages, whose first touch costs several times as much. A block's memory goes
// back to the system with its last holder, whatever becomes of the others.
std::vector<std::shared_ptr<std::byte>> allocate_side_by_side(std::span<const uint64_t> sizes);

}  // namespace ferry

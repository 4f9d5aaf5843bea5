#pragma once

// Overlap that addresses do not show: a file and its mapping, or two mappings of one file.

#include <sys/stat.h>

#include "memory/plan.hpp"

namespace ferry {

// Like `overwrites_source`, for the bytes that the two map from one file.
bool overwrites_mapped_source(const Layout& to, const Layout& from,
                              std::span<const Plan::Block> blocks);
// Checks for such overlap in a transfer between `file` and memory that may be a mapping of it.
bool overwrites_own_mapping(const struct stat& file, bool writes_file, const Layout& memory,
                            std::span<const Plan::Block> blocks);
// Whether either end of the range is a mapping of a file that has a name, by which it can change.
bool maps_named_file(uintptr_t low, uintptr_t high);

}  // namespace ferry

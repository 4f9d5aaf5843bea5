#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace ferry {

// The allocators return uninitialised memory, aligned for any element, freed with its last holder.

// Memory in a segment, which local peers can map.
std::shared_ptr<std::byte> allocate_shared(uint64_t nbytes);
// A whole segment, which a peer that has mapped it can go on reading after it has been freed here.
std::shared_ptr<std::byte> allocate_segment(uint64_t nbytes);
// A block that a forked child may hold is not reused or freed until this finds the children gone.
void reclaim_shared();

// Private memory on huge pages. Freed blocks are pooled, since a first touch costs more than a
// copy.
std::shared_ptr<std::byte> allocate_private(uint64_t nbytes);
// Returns the pooled blocks to the system.
void trim_private_pool();

}  // namespace ferry

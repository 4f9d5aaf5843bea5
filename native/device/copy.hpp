#pragma once

// Copies between any two kinds of memory.

#include "device/copies.hpp"
#include "device/staging.hpp"
#include "memory/host_copy.hpp"

namespace ferry {

// A device copies directly, except that pageable host memory passes through a staging buffer.
// Throws what a driver or `source` does, and kOutOfRange for an unmapped address.
void copy(Cursor& to, Cursor& from, uint64_t nbytes, const ForeignMemory* source = kHere,
          Stores stores = Stores::kCached, Kernels kernels = Kernels::kAvoid);
// Like `copy`, but to and from a plain buffer.
void gather(std::byte* to, Cursor& from, uint64_t nbytes);
void scatter(Cursor& to, const std::byte* from, uint64_t nbytes);
// Overwrites the next bytes with zeros.
void erase(Cursor& to, uint64_t nbytes);

// `start_download` and `start_upload` move `nbytes` at `offset` in the staging buffer, and end when
// `copies` does. An upload may leave those bytes in another order.
void start_download(DeviceCopies& copies, Cursor& from, const Staging& to, uint64_t offset,
                    uint64_t nbytes, const ForeignMemory* source = kHere);
void start_upload(DeviceCopies& copies, Cursor& to, const Staging& from, uint64_t offset,
                  uint64_t nbytes);

}  // namespace ferry

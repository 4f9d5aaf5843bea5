#pragma once

// Copies in which some spans are on a device.

#include "device/copies.hpp"
#include "device/staging.hpp"
#include "memory/copy.hpp"

namespace ferry {

// Between devices it copies directly, and otherwise through a staging buffer.
void copy_with_devices(Cursor& to, Cursor& from, uint64_t nbytes, pid_t source, Stores stores);

// These two move `nbytes` at `offset` in the staging buffer. They are over when `copies` is.
// An upload may leave those bytes in another order.
void start_download(DeviceCopies& copies, Cursor& from, const Staging& to, uint64_t offset,
                    uint64_t nbytes, pid_t source = kHere);
void start_upload(DeviceCopies& copies, Cursor& to, const Staging& from, uint64_t offset,
                  uint64_t nbytes);

}  // namespace ferry

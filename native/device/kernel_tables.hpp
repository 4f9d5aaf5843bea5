#pragma once

// The host's side of the copy kernels.

#include "device/kernels.hpp"
#include "memory/cast.hpp"
#include "memory/cursor.hpp"

namespace ferry {

// Whether the copy kernels can run on the device. The first call starts to load them, and calls
// wait for that only during its first second, since loading may wait for the user's kernels.
bool kernels_loaded(Device device);

// Takes bytes from both cursors: at most `limit`, and no more than their current stretches have.
kernels::Strided take_strided(Cursor& to, Cursor& from, uint64_t limit);
// The same for a cast, where `limit` counts elements.
kernels::Converted take_converted(Cursor& to, Cursor& from, uint64_t limit, const Cast& cast);

}  // namespace ferry

#pragma once

#include "base/workers.hpp"
#include "memory/cast.hpp"
#include "memory/layout.hpp"

namespace ferry {

// Converts all of `from` into `to`: by a kernel if either is on a device that can run ours, and
// otherwise on the host, on as many threads as pay.
Status cast_copy(const Layout& to, const Layout& from, Cast cast, Workers& workers);

}  // namespace ferry

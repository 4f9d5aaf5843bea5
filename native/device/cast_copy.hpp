#pragma once

#include "base/workers.hpp"
#include "memory/cast.hpp"
#include "memory/layout.hpp"

namespace ferry {

// Converts all of `from` into `to`, on as many threads as pay. Device memory goes through the host.
Status cast_copy(const Layout& to, const Layout& from, Cast cast, Workers& workers);

}  // namespace ferry

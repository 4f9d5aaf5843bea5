#pragma once

#include <map>
#include <string_view>

namespace ferry::ucx {

using Routes = std::map<std::string_view, void*>;

// Has libucp, libuct and libucs call these functions in place of those that they import by these
// names. Nothing else in the process is affected.
void reroute(void* libucp, const Routes& routes);

}  // namespace ferry::ucx

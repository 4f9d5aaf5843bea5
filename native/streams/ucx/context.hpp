#pragma once

#include <memory>

namespace ferry::ucx {

// A context lives while any worker uses it. One for peers on loopback keeps UCX's own listening
// sockets there too, unless UCX_NET_DEVICES says otherwise.
std::shared_ptr<void> context(bool loopback);

// Throws unless enough descriptors are left for a context and a worker, as UCX aborts without.
void require_spare_descriptors();

}  // namespace ferry::ucx

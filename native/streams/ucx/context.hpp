#pragma once

#include <memory>

namespace ferry::ucx {

// A context lives while any worker uses it. One for peers on loopback keeps UCX's own listening
// sockets there too, unless UCX_NET_DEVICES says otherwise.
std::shared_ptr<void> context(bool loopback);

// Throws unless there are enough left for a context and a worker. UCX aborts when they run out.
void require_spare_descriptors();

}  // namespace ferry::ucx

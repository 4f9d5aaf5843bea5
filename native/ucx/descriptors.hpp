#pragma once

namespace ferry::ucx {

// Makes the descriptors that UCX opens from now on `Descriptor`s, which forked children do not
// hold. UCX offers no list of them, so its libraries' calls to libc are routed through us.
//
// Its shared memory also becomes a memfd. As a file in /dev/shm it would have a name for some
// milliseconds, and a process killed then would leave it behind.
void adopt_descriptors(void* libucp);

// Throws unless there are enough left for a context and a worker. UCX aborts when they run out.
void require_spare_descriptors();

}  // namespace ferry::ucx

#pragma once

// The two ways in which UCX would abort the process on an RDMA fabric, and what keeps it from them.

#include <cstddef>

namespace ferry::ucx {

// How many RDMA devices the context uses.
size_t fabric_devices(void* context);

// Throws kUnavailable unless one more worker can start on that many devices.
void require_room_for_worker(size_t devices);

// Before 1.14, UCX fails an assertion as it closes or times out an endpoint whose first packet has
// had no answer. The worker of such an endpoint is abandoned: never called again, and never freed.
bool aborts_on_unanswered_endpoints();
void count_abandoned_worker();

}  // namespace ferry::ucx

// A double of libcuda, with the prototypes of the real header. Its parts are compiled as one unit,
// because they share the state in accelerator.hpp.

#include "cuda/contexts.hpp"
#include "cuda/copies.hpp"
#include "cuda/memory.hpp"
#include "cuda/modules.hpp"
#include "cuda/rdma.hpp"
#include "cuda/streams.hpp"
#include "cuda/virtual_memory.hpp"

#pragma once

#include <cstddef>

namespace ferry {

// Copies around the cache, which spares reading the destination first. The stores are unordered
// until `finish_streaming()`.
void streaming_copy(std::byte* to, const std::byte* from, size_t nbytes);
void finish_streaming();

}  // namespace ferry

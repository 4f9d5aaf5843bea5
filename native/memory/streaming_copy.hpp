#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace ferry {

// Copies around the cache, which spares reading the destination first. The stores are unordered
// until `finish_streaming()`.
void streaming_copy(std::byte* to, const std::byte* from, size_t nbytes);
void finish_streaming();

// A word in shared memory that another process changes before it reuses a source.
struct SourceGuard {
  const std::atomic<uint64_t>* word = nullptr;
  uint64_t expected = 0;

  // The check is ordered after the earlier loads from the source.
  bool holds() const {
    std::atomic_thread_fence(std::memory_order_acquire);
    return word->load(std::memory_order_relaxed) == expected;
  }
};

// Stores only bytes that it had loaded while the guard still held. False if it had to stop.
bool copy_while(std::byte* to, const std::byte* from, size_t nbytes, SourceGuard guard,
                bool streaming);

}  // namespace ferry

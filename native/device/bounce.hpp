#pragma once

#include <memory>

#include "memory/cursor.hpp"

namespace ferry {

// Reaches a local peer's device memory that cannot be mapped here. The peer copies it into a buffer
// on its device that can.
class DeviceBounce {
 public:
  // The device index of such a span, which keeps the peer's addresses.
  static constexpr int32_t kUnmapped = -1;

  // Bytes that a copy can read for as long as this lives.
  struct Readable {
    Layout layout;
    std::shared_ptr<const void> keeper;
  };

  // Takes as many of the next bytes as one bounce buffer serves, `limit` at most. It waits a
  // bounded time for the peer, so call it without a pin. Throws kPathRefused.
  Readable take(Cursor& from, uint64_t limit) const;

 protected:
  // The bytes of some spans, end to end.
  struct Batch {
    std::byte* data;
    Device device;
    std::shared_ptr<const void> keeper;
  };

  ~DeviceBounce() = default;
  virtual Batch fetch(std::span<const Span> spans) const = 0;
};

}  // namespace ferry

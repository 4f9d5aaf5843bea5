#pragma once

#include <string>
#include <vector>

#include "memory/layout.hpp"

namespace ferry {

// What an owner tells a peer that opens a region.
struct Listing {
  struct Place {
    uint64_t segment = 0;  // 0: not in one.
    uint64_t offset = 0;
    uint64_t segment_bytes = 0;
  };

  struct Part {
    Span span;  // At the owner's addresses.
    Place place;
  };

  // A stretch of the region whose elements have one type.
  struct TypedRange {
    Extent range;
    std::string dtype;
  };

  uint64_t nbytes = 0;
  bool writable = false;
  uint32_t slot = 0;      // In the region table.
  uint64_t sequence = 0;  // At which `description` was current.
  std::string description;
  std::vector<TypedRange> types;  // In order. Plain bytes have none.
  // These two are only for trusted peers.
  std::vector<Part> parts;
  std::string device_export;  // Empty if all spans are on the host.

  std::string encode() const;
  static Listing decode(std::string_view body);
};

}  // namespace ferry

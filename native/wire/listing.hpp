#pragma once

#include <string>
#include <vector>

#include "base/codec.hpp"
#include "memory/layout.hpp"

namespace ferry {

void encode_span(Encoder& out, const Span& span);
Span decode_span(Decoder& in);

// What an owner tells a peer that opens a region.
struct Listing {
  // A stretch of the region whose elements have one type.
  struct TypedRange {
    Extent range;
    std::string dtype;
  };

  uint64_t nbytes = 0;
  bool writable = false;
  uint32_t slot = 0;      // The region's slot in the region table.
  uint64_t sequence = 0;  // The sequence number at which `description` was current.
  std::string description;
  std::vector<TypedRange> types;  // In order. Plain bytes have none.
  // The fields below are only for trusted peers.
  bool on_device = false;
  std::vector<std::pair<uint8_t, std::string>> passed_over;  // By the bit of each transport.
  std::string memory;  // For `PeerMemory::import`. Empty if no back end can export the region.

  std::string encode() const;
  static Listing decode(std::string_view body);
};

}  // namespace ferry

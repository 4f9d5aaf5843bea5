#pragma once

#include "base/secrets.hpp"
#include "streams/rdma/ports.hpp"

namespace ferry::rdma {

inline constexpr size_t kMaxWindows = 4096;

// Exported memory, as its reader sees it: windows that are laid end to end.
struct Descriptor {
  struct Window {
    uint64_t address;
    uint64_t nbytes;
  };
  // Where an offset lies, and how many bytes its window has from there.
  struct Place {
    uint64_t address;
    uint32_t key;
    uint64_t nbytes;
  };

  std::string encode() const;
  // Throws unless it has a key for each window on each of the exporter's ports.
  static Descriptor decode(std::string_view bytes, size_t port_count);
  uint64_t nbytes() const { return ends.empty() ? 0 : ends.back(); }
  Place locate(uint64_t offset, size_t port) const;

  Token connection{};  // Its keys mean nothing on another.
  PortSet nearest = 0;
  std::vector<Window> windows;
  std::vector<uint32_t> keys;  // By window, and then by port.
  std::vector<uint64_t> ends;  // `decode` works these out.
};

}  // namespace ferry::rdma

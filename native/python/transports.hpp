#pragma once

// Transports and targets, as Python names them.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "net/handshake.hpp"
#include "python/bridge.hpp"

namespace ferry::python {

// A secret with its id, which Python holds as 24 bytes.
inline std::optional<RegionKey> secret_from(const std::optional<nb::bytes>& packed) {
  if (!packed) return std::nullopt;
  return Decoder(as_string(*packed)).get<RegionKey>();
}

inline nb::dict by_name(const Reasons& reasons) {
  nb::dict named;
  for (const auto& [transport, why] : reasons) named[transport->name] = why;
  return named;
}

}  // namespace ferry::python

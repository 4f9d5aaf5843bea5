#pragma once

// Transports and targets, as Python names them.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "net/handshake.hpp"
#include "python/bridge.hpp"

namespace ferry::python {

inline nb::dict by_name(const Reasons& reasons) {
  nb::dict named;
  for (const auto& [transport, why] : reasons) named[transport->name] = why;
  return named;
}

}  // namespace ferry::python

#pragma once

// Native memory, handed to Python.

#include <nanobind/ndarray.h>

#include "python/bridge.hpp"

namespace ferry::python {

template <class Owner>
nb::capsule keeper_of(Owner owner) {
  return nb::capsule(new Owner(std::move(owner)),
                     [](void* held) noexcept { delete static_cast<Owner*>(held); });
}

// A NumPy array that keeps `owner` alive.
template <class Owner>
auto bytes_held_by(Owner owner, std::byte* data, uint64_t nbytes) {
  return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(data, {nbytes}, keeper_of(std::move(owner)));
}

}  // namespace ferry::python

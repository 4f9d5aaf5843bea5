#pragma once

// The start of DLPack's exchange API, version 1, which describes a tensor without calling Python.

#include <nanobind/ndarray.h>

namespace ferry::python::dlpack_abi {

struct ExchangeApi {
  uint32_t major, minor;
  void* older_api;
  void* allocate;
  void* export_owning;
  void* import_owning;
  // May be null. The result is valid until Python runs again.
  int (*describe)(void* object, nanobind::dlpack::dltensor* out);
};

}  // namespace ferry::python::dlpack_abi

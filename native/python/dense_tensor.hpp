#pragma once

#include <optional>
#include <span>

#include "python/torch_storage.hpp"

namespace ferry::python {

// Holds the most common kind of torch tensor without running any Python: a contiguous one in the
// process's own host memory. Every other kind, and every error, is left to `view_of`.
class DenseTensor {
 public:
  // Takes any object.
  explicit DenseTensor(nb::handle object);

  // The rest is valid only if this is true.
  explicit operator bool() const { return hold_.has_value(); }
  nb::handle dtype() const { return dtype_; }
  nb::handle shape() const { return shape_; }
  std::span<std::byte> bytes() const { return bytes_; }
  StorageHold& hold() { return *hold_; }

 private:
  void describe(nb::handle tensor);

  nb::object dtype_, shape_;
  std::span<std::byte> bytes_;
  std::optional<StorageHold> hold_;
};

}  // namespace ferry::python

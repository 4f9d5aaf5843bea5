#pragma once

#include <cstddef>
#include <span>
#include <string_view>

namespace ferry {

// Combines arrays of host memory element by element, in the order given, so that the same inputs
// give the same bits in every process. 16-bit floats are combined as 32-bit ones and rounded once.
class Reduction {
 public:
  using Sources = std::span<const std::byte* const>;

  // Throws kInvalid unless the operation is defined for the type.
  Reduction(std::string_view type, std::string_view operation);

  // `result` may be one of the sources, but must not overlap one in part. Nothing need be aligned.
  void apply(std::byte* result, Sources sources, size_t nbytes) const;

 private:
  void (*kernel_)(std::byte*, Sources, size_t) = nullptr;
};

}  // namespace ferry

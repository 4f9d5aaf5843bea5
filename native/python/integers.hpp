#pragma once

#include <vector>

#include "python/bridge.hpp"

namespace ferry::python {

// A copy of one integer, or of a flat list or array of them. One that is negative or too large
// becomes 2^62 or more.
class Integers {
 public:
  // `what` names the argument in errors.
  Integers(nb::handle numbers, const char* what);

  bool scalar() const { return scalar_; }
  size_t size() const { return size_; }
  uint64_t operator[](size_t index) const { return size_ == 1 ? first_ : many_[index]; }

 private:
  uint64_t* resize(size_t size);
  bool try_array(nb::handle numbers, const char* what);

  bool scalar_ = false;
  size_t size_ = 0;
  uint64_t first_ = 0;  // Spares a single number the allocation.
  std::vector<uint64_t> many_;
};

}  // namespace ferry::python

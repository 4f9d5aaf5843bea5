#pragma once

#include "addressing/compound_op.hpp"
#include "python/pending.hpp"

namespace ferry::python {

// Python's handle on a `CompoundOp`.
struct PendingCompound : Pending {
  using Pending::Pending;
  explicit PendingCompound(Pending pending) : Pending(std::move(pending)) {}

  CompoundOp& compound() const { return static_cast<CompoundOp&>(operation()); }
};

}  // namespace ferry::python

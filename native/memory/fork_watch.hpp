#pragma once

#include "memory/mapping.hpp"

namespace ferry {

// Tells whether any process that was forked from this one since it was made still has our
// mappings. It is a page of a memfd that they inherit: the kernel refuses to seal a memfd against
// writes while anyone has it mapped.
class ForkWatch {
 public:
  ForkWatch() { renew(); }

  // Call it under a `UniqueFd::ForkLock`. Returns false when in doubt.
  bool children_are_gone();

 private:
  void renew();

  UniqueFd memfd_;
  Mapping page_;
  bool blind_ = false;  // A child may have been forked while there was no page to inherit.
};

}  // namespace ferry

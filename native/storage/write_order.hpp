#pragma once

#include <map>
#include <memory>

#include "base/gate.hpp"
#include "memory/cursor.hpp"

namespace ferry {

// Makes the writes to a file that may overlap take turns, at a cost that does not grow with the
// number of those pending.
class WriteOrder {
 public:
  // Returns a gate that is done once the earlier writes into `span` are, or nothing if they already
  // are. Someone must hold `write` until it is done.
  std::shared_ptr<Gate> admit(const std::shared_ptr<Gate>& write, Extent span);

 private:
  struct Stretch {
    uint64_t end;
    // Done, or gone, once the latest write here and all that it had to wait for are done.
    std::weak_ptr<Gate> clear;
  };
  using Stretches = std::map<uint64_t, Stretch>;

  Stretches::iterator split_at(uint64_t offset);
  void prune();

  std::mutex mutex_;
  Stretches stretches_;  // By their starts. None overlap.
  size_t prune_at_ = 0;
};

}  // namespace ferry

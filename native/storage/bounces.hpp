#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "memory/mapping.hpp"

namespace ferry {

// Aligned buffers, for chunks that the kernel cannot move in place. They are cut from huge pages,
// which a disk takes as one segment. The limits on chunks in flight also limit their total.
class Bounces {
 public:
  static constexpr uint64_t kMaxBytes = kHugePage;

  struct GiveBack {
    Bounces* pool;
    uint64_t size;
    void operator()(std::byte* buffer) const;
  };
  using Buffer = std::unique_ptr<std::byte, GiveBack>;

  Buffer take(uint64_t nbytes);

 private:
  std::mutex mutex_;
  std::vector<Mapping> pages_;
  std::map<uint64_t, std::vector<std::byte*>> idle_;  // By size.
};

}  // namespace ferry

#pragma once

#include <mutex>
#include <string>
#include <unordered_map>

#include "base/clock.hpp"

namespace ferry {

// A region's description, and a sequence number that is odd while its owner changes it. A reader
// that sees the same even number before and after has read one version. A reader that keeps losing
// that race takes a hold, for which later updates wait. Holds expire unless they are renewed.
class SeqLock {
 public:
  explicit SeqLock(std::string description);

  uint64_t sequence();
  std::pair<uint64_t, std::string> snapshot();

  void hold(uint64_t reader);
  void release(uint64_t reader);

  // An update waits only for the holds that came before it, so readers cannot starve it either.
  uint64_t holds_so_far();
  bool try_begin_update(uint64_t holds_before);
  void end_update(std::string description);

 private:
  struct Hold {
    uint64_t number;
    Instant expiry;
  };

  void drop_expired();

  std::mutex mutex_;
  uint64_t sequence_ = 0;
  std::string description_;
  std::unordered_map<uint64_t, Hold> holds_;
  uint64_t holds_so_far_ = 0;
};

}  // namespace ferry

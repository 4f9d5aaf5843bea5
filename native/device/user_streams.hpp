#pragma once

#include <memory>
#include <set>

#include "base/gate.hpp"
#include "memory/layout.hpp"

namespace ferry {

// A stream of the user's, whose queued work may still write or read a buffer.
struct UserStream {
  Device device;
  uint64_t stream;

  auto operator<=>(const UserStream&) const = default;
};

// Ends when the work that is queued on these streams by now has run. Null if it already has. Call
// it on the user's thread, since a default stream can be that thread's own.
std::shared_ptr<Operation> after_queued_work(const std::set<UserStream>& user_streams,
                                             Duration timeout = kForever);

inline constexpr const char* kStreamIsBusy =
    "the work queued before it on its stream has not finished";

}  // namespace ferry

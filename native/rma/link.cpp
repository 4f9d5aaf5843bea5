#include "rma/link.hpp"

namespace ferry {

// A client asks after a connection within seconds of losing it.
constexpr size_t kRememberedConnections = 256;

void Link::add(const Hello& hello, std::weak_ptr<Connection> connection,
               std::shared_ptr<const Served> served) {
  std::lock_guard lock(mutex_);
  auto ended = std::ranges::find_if(members_, [](auto& each) { return each.connection.expired(); });
  if (members_.size() >= kRememberedConnections && ended != members_.end()) members_.erase(ended);
  members_.push_back({hello.connection_id(), std::move(connection), std::move(served)});
}

std::pair<std::shared_ptr<Connection>, std::shared_ptr<const Served>> Link::find(
    uint64_t connection_id) {
  std::lock_guard lock(mutex_);
  auto found = std::ranges::find(members_, connection_id, &Member::id);
  if (found == members_.end()) throw Error(Code::kPeerLost, "the link has no such connection");
  return {found->connection.lock(), found->served};
}

}  // namespace ferry

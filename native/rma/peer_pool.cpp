#include "rma/peer_pool.hpp"

namespace ferry {

// An unused `Peer` is kept for the next `Remote`, within limits on time and number.
constexpr Duration kIdlePeerTime = std::chrono::seconds(5);
constexpr Duration kUnansweredPeerTime = std::chrono::milliseconds(500);
constexpr size_t kMaxIdlePeers = 8;

std::vector<std::shared_ptr<Peer>> PeerPool::open_peers() {
  std::lock_guard lock(mutex_);
  std::erase_if(peers_, [](const auto& peer) { return peer->closed(); });
  return peers_;
}

void PeerPool::close_idle_peers() {
  std::multimap<Instant, std::shared_ptr<Peer>, std::greater<>> idle;
  for (const auto& peer : open_peers()) {
    if (auto since = peer->idle_since()) idle.emplace(*since, peer);
  }
  size_t kept = 0;
  for (const auto& [since, peer] : idle) {
    // A new `Peer` looks idle too, until its first request.
    bool unwanted = peer->ready() ? now() - since > kIdlePeerTime || ++kept > kMaxIdlePeers
                                  : now() - since > kUnansweredPeerTime;
    if (unwanted) peer->close({Code::kPeerLost, "the idle connection was closed"});
  }
}

std::vector<std::shared_ptr<Operation>> PeerPool::background_writes() {
  std::vector<std::shared_ptr<Operation>> all;
  for (const auto& peer : open_peers())
    std::ranges::move(peer->background_writes(), std::back_inserter(all));
  return all;
}

std::shared_ptr<Peer> PeerPool::connect(Target target) {
  close_idle_peers();
  std::lock_guard lock(mutex_);
  if (closed_) throw Error(Code::kClosed, "the engine is closed");
  std::shared_ptr<Peer> peer = Peer::connect(context_, std::move(target));
  if (peer) peers_.push_back(peer);
  return peer;
}

size_t PeerPool::connection_count() {
  size_t count = 0;
  for (const auto& peer : open_peers()) count += peer->connection_count();
  return count;
}

void PeerPool::tick(bool tidies) {
  for (const auto& peer : open_peers()) {
    peer->expire_stalled();
    if (peer->has_several_paths()) peer->mend_paths();
    if (tidies) peer->tidy();
  }
  if (tidies) close_idle_peers();
}

void PeerPool::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  auto peers = std::exchange(peers_, {});
  lock.unlock();
  for (const auto& peer : peers) peer->close({Code::kCancelled, "the engine was closed"});
}

}  // namespace ferry

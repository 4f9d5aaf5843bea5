#include "rma/link_pool.hpp"

namespace ferry {

// A link that no remote uses is kept for the next one, but not for long and not in great numbers.
constexpr Duration kIdleLinkTime = std::chrono::seconds(5);
constexpr Duration kUnansweredLinkTime = std::chrono::milliseconds(500);
constexpr size_t kMaxIdleLinks = 8;

std::vector<std::shared_ptr<Link>> LinkPool::open_links() {
  std::lock_guard lock(mutex_);
  std::erase_if(links_, [](const auto& link) { return link->closed(); });
  return links_;
}

void LinkPool::close_idle_links() {
  std::multimap<Instant, std::shared_ptr<Link>, std::greater<>> idle;
  for (const auto& link : open_links()) {
    if (auto since = link->idle_since()) idle.emplace(*since, link);
  }
  size_t kept = 0;
  for (const auto& [since, link] : idle) {
    // A link that has only just been made looks idle too, until its first request.
    bool unwanted = link->ready() ? now() - since > kIdleLinkTime || ++kept > kMaxIdleLinks
                                  : now() - since > kUnansweredLinkTime;
    if (unwanted) link->close({Code::kPeerLost, "the idle connection was closed"});
  }
}

std::vector<std::shared_ptr<Operation>> LinkPool::background_writes() {
  std::vector<std::shared_ptr<Operation>> all;
  for (const auto& link : open_links())
    std::ranges::move(link->background_writes(), std::back_inserter(all));
  return all;
}

std::shared_ptr<Link> LinkPool::connect(Target target) {
  close_idle_links();
  std::lock_guard lock(mutex_);
  if (closed_) throw Error(Code::kClosed, "the engine is closed");
  std::shared_ptr<Link> link = Link::connect(context_, std::move(target));
  if (link) links_.push_back(link);
  return link;
}

size_t LinkPool::connection_count() {
  size_t count = 0;
  for (const auto& link : open_links()) count += link->lane_count();
  return count;
}

void LinkPool::tick(bool tidies) {
  for (const auto& link : open_links()) {
    link->expire_stalled();
    if (tidies) link->tidy();
  }
  if (tidies) close_idle_links();
}

void LinkPool::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  auto links = std::exchange(links_, {});
  lock.unlock();
  for (const auto& link : links) link->close({Code::kCancelled, "the engine was closed"});
}

}  // namespace ferry

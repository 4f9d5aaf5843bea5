#include "engine/engine.hpp"

#include "memory/allocate.hpp"

namespace ferry {

constexpr Duration kTick = std::chrono::milliseconds(50);
constexpr int kTicksPerTidy = 10;
// A link that no remote uses is kept for the next one, but not for long and not in great numbers.
constexpr Duration kIdleLinkTime = std::chrono::seconds(5);
constexpr Duration kUnansweredLinkTime = std::chrono::milliseconds(500);
constexpr size_t kMaxIdleLinks = 8;

Engine::Engine(Settings settings, const Endpoint& endpoint)
    : context_(std::make_shared<Context>(std::move(settings))),
      server_(std::make_shared<Server>(context_)) {
  try {
    port_ = server_->listen(endpoint);
    auto started = std::make_shared<Operation>();
    timekeeper_ = start_thread("ferry-timers", [this, started] { keep_time(*started); });
    started->wait();
  } catch (...) {
    close();
    throw;
  }
}

void Engine::keep_time(Operation& started) {
  context_->regions.table().claim();
  started.finish({});
  for (int tick = 1;; ++tick) {
    Instant due = now() + kTick;
    if (stop_.wait_until(due)) break;
    // If this process was stopped, the replies that came meanwhile get a tick to be read.
    if (now() - due > 4 * kTick && stop_.wait_until(now() + kTick)) break;
    attempt([&] {
      bool tidies = tick % kTicksPerTidy == 0;
      for (const auto& link : open_links()) {
        link->expire_stalled();
        if (tidies) link->tidy();
      }
      if (tidies) {
        close_idle_links();
        server_->tidy();
        reclaim_shared();
      }
      for (const auto& tenant : tenants()) tenant->tick(tidies);
    });
  }
  context_->regions.table().abandon();
}

std::vector<std::shared_ptr<Link>> Engine::open_links() {
  std::lock_guard lock(mutex_);
  std::erase_if(links_, [](const auto& link) { return link->closed(); });
  return links_;
}

void Engine::close_idle_links() {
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

std::vector<std::shared_ptr<Operation>> Engine::background_writes() {
  std::vector<std::shared_ptr<Operation>> all;
  for (const auto& link : open_links())
    std::ranges::move(link->background_writes(), std::back_inserter(all));
  return all;
}

std::shared_ptr<Link> Engine::connect(Link::Target target) {
  close_idle_links();
  std::lock_guard lock(mutex_);
  if (stop_.closed()) throw Error(Code::kClosed, "the engine is closed");
  std::shared_ptr<Link> link = Link::connect(context_, std::move(target));
  if (link) links_.push_back(link);
  return link;
}

void Engine::host(std::shared_ptr<Tenant> tenant) {
  std::lock_guard lock(mutex_);
  if (stop_.closed()) throw Error(Code::kClosed, "the engine is closed");
  tenants_.push_back(std::move(tenant));
}

std::vector<std::shared_ptr<Tenant>> Engine::tenants() {
  std::lock_guard lock(mutex_);
  return tenants_;
}

size_t Engine::connection_count() {
  size_t count = server_->session_count();
  for (const auto& link : open_links()) count += link->lane_count();
  return count;
}

void Engine::close() {
  std::call_once(closing_, [this] {
    stop_.finish({});
    if (timekeeper_.joinable()) timekeeper_.join();
    for (const auto& link : open_links()) link->close({Code::kCancelled, "the engine was closed"});
    open_links();
    for (const auto& tenant : tenants()) tenant->close();
    server_->close();
    for (Reactor& reactor : context_->reactors) reactor.stop();
    context_->workers.stop();
    context_->regions.close_all();
    context_->inbox.close();
  });
}

}  // namespace ferry

#include "engine/engine.hpp"

namespace ferry {

constexpr Duration kTick = std::chrono::milliseconds(50);
constexpr int kTicksPerTidy = 10;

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
      if (tidies) server_->tidy();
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

std::shared_ptr<Link> Engine::connect(Link::Target target) {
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

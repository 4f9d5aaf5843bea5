#include "engine/engine.hpp"

#include "memory/allocate.hpp"

namespace ferry {

constexpr Duration kTick = std::chrono::milliseconds(50);
constexpr int kTicksPerTidy = 10;

void Engine::add(std::shared_ptr<Service> service) {
  std::lock_guard lock(mutex_);
  if (stop_.closed()) throw Error(Code::kClosed, "the engine is closed");
  services_.push_back(std::move(service));
}

std::vector<std::shared_ptr<Service>> Engine::services() {
  std::lock_guard lock(mutex_);
  return services_;
}

void Engine::start() {
  auto started = std::make_shared<Operation>();
  timer_ = start_thread("ferry-timers", [this, started] { run_timer(*started); });
  started->wait();
}

void Engine::run_timer(Operation& started) {
  auto first = services();
  for (const auto& service : first) service->on_timer_start();
  started.finish({});
  for (int tick = 1;; ++tick) {
    Instant due = now() + kTick;
    if (stop_.wait_until(due)) break;
    // If this process was stopped, the replies that came meanwhile get a tick to be read.
    if (now() - due > 4 * kTick && stop_.wait_until(now() + kTick)) break;
    attempt([&] {
      bool tidies = tick % kTicksPerTidy == 0;
      for (const auto& service : services()) service->tick(tidies);
      if (tidies) reclaim_shared();
    });
  }
  for (const auto& service : first) service->on_timer_stop();
}

void Engine::close() {
  std::call_once(closing_, [this] {
    stop_.finish({});
    if (timer_.joinable()) timer_.join();
    for (const auto& service : services()) service->close();
    for (Reactor& reactor : context_->reactors) reactor.stop();
    context_->workers.stop();
  });
}

}  // namespace ferry

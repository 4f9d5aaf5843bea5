#pragma once

#include "engine/context.hpp"

namespace ferry {

// A layer that runs on an engine's threads.
class Service {
 public:
  virtual ~Service() = default;
  // The timer thread calls these hooks as it starts and as it stops.
  virtual void on_timer_start() {}
  virtual void on_timer_stop() {}
  // Called twenty times a second. `tidies` is set about twice a second.
  virtual void tick(bool tidies) = 0;
  // Called just before the engine's threads stop.
  virtual void close() = 0;
};

// Owns an engine's threads, and ticks its services.
class Engine {
 public:
  explicit Engine(Settings settings) : context_(std::make_shared<Context>(std::move(settings))) {}
  ~Engine() { close(); }

  const std::shared_ptr<Context>& context() const { return context_; }

  // Only a service that is added before `start` hears of the timer's start and stop.
  void add(std::shared_ptr<Service> service);
  void start();
  // Closes the services in the order in which they were added, and stops the threads.
  void close();

 private:
  void run_timer(Operation& started);
  std::vector<std::shared_ptr<Service>> services();

  const std::shared_ptr<Context> context_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Service>> services_;
  std::once_flag closing_;
  Operation stop_;
  std::thread timer_;
};

}  // namespace ferry

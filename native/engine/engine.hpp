#pragma once

#include "engine/link.hpp"
#include "engine/server.hpp"

namespace ferry {

// A layer above that runs on an engine's threads.
class Tenant {
 public:
  virtual ~Tenant() = default;
  // Called twenty times a second. `tidies` is set about twice a second.
  virtual void tick(bool tidies) = 0;
  // The threads are about to stop.
  virtual void close() = 0;
};

// Owns an engine's threads, its server and its links.
class Engine {
 public:
  Engine(Settings settings, const Endpoint& endpoint);
  ~Engine() { close(); }

  const std::shared_ptr<Context>& context() const { return context_; }
  uint16_t port() const { return port_; }
  size_t connection_count();

  // Null if the target is local and its owner is not here.
  std::shared_ptr<Link> connect(Link::Target target);
  std::vector<std::shared_ptr<Operation>> background_writes();
  void host(std::shared_ptr<Tenant> tenant);
  // Cancels the transfers, closes the regions and frees the port.
  void close();

 private:
  void close_idle_links();
  void keep_time(Operation& started);
  std::vector<std::shared_ptr<Link>> open_links();
  std::vector<std::shared_ptr<Tenant>> tenants();

  const std::shared_ptr<Context> context_;
  const std::shared_ptr<Server> server_;
  uint16_t port_ = 0;

  std::mutex mutex_;
  std::vector<std::shared_ptr<Link>> links_;
  std::vector<std::shared_ptr<Tenant>> tenants_;
  std::once_flag closing_;
  Operation stop_;
  std::thread timekeeper_;
};

}  // namespace ferry

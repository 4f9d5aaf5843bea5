#pragma once

#include "engine/link.hpp"
#include "engine/server.hpp"

namespace ferry {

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
  // Cancels the transfers, closes the regions and frees the port.
  void close();

 private:
  void keep_time(Operation& started);
  std::vector<std::shared_ptr<Link>> open_links();

  const std::shared_ptr<Context> context_;
  const std::shared_ptr<Server> server_;
  uint16_t port_ = 0;

  std::mutex mutex_;
  std::vector<std::shared_ptr<Link>> links_;
  std::once_flag closing_;
  Operation stop_;
  std::thread timekeeper_;
};

}  // namespace ferry

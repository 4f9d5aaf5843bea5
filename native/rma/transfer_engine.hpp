#pragma once

#include "rma/link_pool.hpp"
#include "rma/server.hpp"

namespace ferry {

// An engine that serves its own regions and reaches those of its peers.
struct TransferEngine : Engine {
  TransferEngine(Settings settings, const Endpoint& endpoint) : Engine(std::move(settings)) {
    add(links);
    add(server);
    start();
    server->listen(endpoint);
  }

  const std::shared_ptr<LinkPool> links = std::make_shared<LinkPool>(context());
  const std::shared_ptr<Server> server = std::make_shared<Server>(context());
};

}  // namespace ferry

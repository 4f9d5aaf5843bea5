#pragma once

#include "rma/peer_pool.hpp"
#include "rma/server.hpp"

namespace ferry {

// An engine that serves its own regions and reaches those of its peers.
struct TransferEngine : Engine {
  TransferEngine(Settings settings, const Endpoint& endpoint) : Engine(std::move(settings)) {
    add(peers);
    add(server);
    server->listen(endpoint);  // First, since the timer looks at the listener.
    start();
  }

  const std::shared_ptr<PeerPool> peers = std::make_shared<PeerPool>(context());
  const std::shared_ptr<Server> server = std::make_shared<Server>(context());
};

}  // namespace ferry

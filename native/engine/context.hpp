#pragma once

#include "memory/transfer_request.hpp"
#include "net/network.hpp"
#include "net/transports.hpp"

namespace ferry {

// What the parts of one engine share. It outlives the engine's threads, for as long as any handle.
struct Context : Network {
  using Network::Network;

  std::atomic<uint64_t> pending_transfers{0};
  const std::shared_ptr<UnseenFailures> failures = std::make_shared<UnseenFailures>();
};

}  // namespace ferry

#pragma once

#include "memory/order.hpp"
#include "net/network.hpp"
#include "net/transports.hpp"

namespace ferry {

struct Stats {
  struct Tally {
    std::atomic<uint64_t> transfers{0};
    std::atomic<uint64_t> nbytes{0};
  };

  Tally& of(Transport transport, Direction direction) {
    return tallies[transport->bit][static_cast<int>(direction)];
  }

  void count(Transport transport, Direction direction, uint64_t nbytes) {
    of(transport, direction).transfers.fetch_add(1, std::memory_order_relaxed);
    of(transport, direction).nbytes.fetch_add(nbytes, std::memory_order_relaxed);
  }

  Tally tallies[32][2];
  std::atomic<uint64_t> pending{0};
  std::atomic<uint64_t> failed{0};
};

// What the parts of one engine share. It outlives the engine's threads, for as long as any handle.
struct Context : Network {
  using Network::Network;

  Stats stats;
  const std::shared_ptr<UnseenFailures> failures = std::make_shared<UnseenFailures>();
};

}  // namespace ferry

#pragma once

#include <algorithm>
#include <array>

#include "base/threads.hpp"
#include "base/workers.hpp"
#include "engine/inbox.hpp"
#include "engine/regions.hpp"
#include "transport/handshake.hpp"
#include "transport/reactor.hpp"

namespace ferry {

enum class Direction { kRead, kWrite };

struct Stats {
  struct Tally {
    std::atomic<uint64_t> transfers{0};
    std::atomic<uint64_t> nbytes{0};
  };

  Tally& of(Transport transport, Direction direction) {
    return tallies[static_cast<int>(transport)][static_cast<int>(direction)];
  }

  void count(Transport transport, Direction direction, uint64_t nbytes) {
    of(transport, direction).transfers.fetch_add(1, std::memory_order_relaxed);
    of(transport, direction).nbytes.fetch_add(nbytes, std::memory_order_relaxed);
  }

  Tally tallies[std::size(kTransportNames)][2];
  std::atomic<uint64_t> pending{0};
  std::atomic<uint64_t> failed{0};
};

struct Settings {
  TransportSet transports;
  Key key;
  Duration timeout;
};

// What the parts of one engine share. It outlives the engine's threads, for as long as any handle.
struct Context {
  explicit Context(Settings settings)
      : settings(std::move(settings)), reactors(std::clamp(core_count(), 2u, 4u)) {}

  // In turn, so that the connections of one peer get a thread each.
  Reactor& next_reactor() { return reactors[reactor_turn++ % reactors.size()]; }

  const Settings settings;
  const Token id = random_token();
  Stats stats;
  const std::shared_ptr<UnseenFailures> failures = std::make_shared<UnseenFailures>();
  Regions regions;
  Inbox inbox;
  Workers workers;
  std::vector<Reactor> reactors;
  std::atomic<size_t> reactor_turn{0};
};

}  // namespace ferry

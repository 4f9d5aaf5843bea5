#pragma once

#include <algorithm>
#include <cstdio>
#include <optional>

#include "base/log.hpp"
#include "base/metrics.hpp"
#include "base/threads.hpp"
#include "base/workers.hpp"
#include "net/reactor.hpp"
#include "net/security.hpp"
#include "wire/frames.hpp"

namespace ferry {

struct Settings {
  TransportSet transports;
  Duration timeout;
  Security security;
  std::optional<std::string> key;
  std::string fabric_devices;  // Names with commas between them, or empty for all.
  uint8_t fabric_traffic_class = 0;
};

// What the connections of one engine share.
struct Network {
  explicit Network(Settings settings)
      : settings(std::move(settings)), reactors(std::clamp(core_count(), 2u, 4u)) {}

  // Round-robin, so that the connections of one peer get a thread each.
  Reactor& next_reactor() { return reactors[reactor_turn++ % reactors.size()]; }

  const Settings settings;
  SecurityPolicy security{settings.security, settings.key};
  const std::shared_ptr<Metrics> metrics = Metrics::create();
  Workers workers;
  std::vector<Reactor> reactors;
  std::atomic<size_t> reactor_turn{0};
};

// Success unless more than `timeout` has passed since the last progress.
inline Status check_timeout(Duration timeout, Duration waited, const char* cause) {
  if (waited <= timeout) return {};
  char text[64];
  std::snprintf(text, sizeof text, "timed out after %g s without progress: ", to_seconds(timeout));
  return {Code::kTimeout, text + std::string(cause)};
}

inline constexpr const char* kPeerIsSilent = "the peer is frozen or unreachable";

}  // namespace ferry

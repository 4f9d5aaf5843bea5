#include "base/metrics.hpp"

#include <bit>

namespace ferry {
namespace {

// Peers choose their own names, and come and go with new ports.
constexpr size_t kMaxNamedPeers = 256;

struct MetricsRegistry {
  std::mutex mutex;
  const std::shared_ptr<Metrics> own = std::make_shared<Metrics>();
  std::set<Metrics*> live{own.get()};
};

}  // namespace

void Series::time(Duration latency) {
  uint64_t nanoseconds = std::max<int64_t>(std::chrono::nanoseconds(latency).count(), 1);
  size_t bucket = (std::bit_width((nanoseconds - 1) / 1000) + 1) / 2;
  add(kLatencySum, nanoseconds);
  add(kFirstBucket + std::min(bucket, kBuckets - 1), 1);
}

void Series::record(Code outcome, uint64_t nbytes, Duration latency) {
  if (outcome != Code::kOk) return count_error(outcome);
  count(1, nbytes);
  time(latency);
}

std::shared_ptr<Metrics> Metrics::create() {
  MetricsRegistry& registry = per_process<MetricsRegistry>();
  std::shared_ptr<Metrics> made(new Metrics(), [&registry](Metrics* ended) {
    std::unique_ptr<Metrics> owner(ended);
    std::lock_guard lock(registry.mutex);
    registry.live.erase(ended);
    for (const auto& [labels, series] : ended->series_) {
      Series& total = registry.own->series(labels);
      for (size_t i = 0; i < series.fields_.size(); ++i) total.add(i, series.fields_[i]);
    }
  });
  std::lock_guard lock(registry.mutex);
  registry.live.insert(made.get());
  return made;
}

std::shared_ptr<Metrics> Metrics::of_process() { return per_process<MetricsRegistry>().own; }

Metrics::Snapshot Metrics::snapshot_all() {
  MetricsRegistry& registry = per_process<MetricsRegistry>();
  Snapshot snapshot;
  std::lock_guard lock(registry.mutex);
  for (Metrics* each : registry.live) each->add_to(snapshot);
  return snapshot;
}

Series& Metrics::series(Labels labels) {
  std::lock_guard lock(mutex_);
  std::string& peer = labels.back();
  if (peers_.size() < kMaxNamedPeers) peers_.insert(peer);
  if (!peer.empty() && !peers_.contains(peer)) peer = "other";
  return series_[labels];
}

void Metrics::add_to(Snapshot& snapshot) {
  std::lock_guard lock(mutex_);
  for (const auto& [labels, series] : series_) {
    Series::Values& values = snapshot[labels];
    for (size_t i = 0; i < values.size(); ++i) values[i] += series.fields_[i];
  }
}

Series& PeerSeries::look_up(Kind kind, std::string transport) {
  constexpr const char* kNames[kKinds] = {"read",       "write",       "notify",        "request",
                                          "serve_read", "serve_write", "serve_request", "send",
                                          "recv",       "file_read",   "file_write"};
  return metrics_->series({kNames[kind], std::move(transport), peer_});
}

}  // namespace ferry

#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "base/clock.hpp"
#include "base/status.hpp"
#include "base/unique_fd.hpp"

namespace ferry {

// The counters of one kind of operation, on one transport, with one peer.
class Series {
 public:
  // Bucket `i` holds the latencies up to 4^i microseconds, and the last one the rest.
  static constexpr size_t kBuckets = 14;
  enum Field {
    kSucceeded,
    kBytes,
    kLatencySum,
    kFirstBucket,
    kFirstError = kFirstBucket + kBuckets
  };
  using Values = std::array<uint64_t, kFirstError + kCodeCount>;

  void count(uint64_t operations, uint64_t nbytes) {
    add(kSucceeded, operations);
    add(kBytes, nbytes);
  }
  void count_error(Code code) { add(kFirstError + static_cast<size_t>(code), 1); }
  void time(Duration latency);
  // The bytes and the latency count only for a success.
  void record(Code outcome, uint64_t nbytes, Duration latency);
  // For operations so short that reading the clock would slow them: whether to time the next one.
  bool sample_due() const { return fields_[kSucceeded].load(std::memory_order_relaxed) % 16 == 0; }

 private:
  friend class Metrics;

  void add(size_t field, uint64_t amount) {
    fields_[field].fetch_add(amount, std::memory_order_relaxed);
  }

  std::array<std::atomic<uint64_t>, std::tuple_size_v<Values>> fields_{};
};

// The series of one engine. When the engine ends, the process-wide `Metrics` takes its counts.
class Metrics {
 public:
  using Labels = std::array<std::string, 3>;  // The operation, the transport and the peer.
  using Snapshot = std::map<Labels, Series::Values>;

  static std::shared_ptr<Metrics> create();
  // For work that belongs to no engine.
  static std::shared_ptr<Metrics> of_process();
  // The sum over every `Metrics` that this process has had.
  static Snapshot snapshot_all();

  // The result lasts as long as this object. Past some number of peers, new ones count as "other".
  Series& series(Labels labels);
  void add_to(Snapshot& snapshot);

 private:
  std::mutex mutex_;
  std::map<Labels, Series> series_;
  std::set<std::string> peers_;
};

// Finds the series of one peer without a lock.
class PeerSeries {
 public:
  enum Kind {
    kRead,
    kWrite,
    kNotify,
    kRequest,
    kServeRead,
    kServeWrite,
    kServeRequest,
    kSend,
    kRecv,
    kFileRead,
    kFileWrite,
    kKinds
  };
  static constexpr size_t kSlots = 32;

  PeerSeries(std::shared_ptr<Metrics> metrics, std::string peer)
      : metrics_(std::move(metrics)), peer_(std::move(peer)) {}

  // Each transport has a slot of its own, and `name` returns its name.
  template <class Name>
  Series& of(Kind kind, size_t slot, Name&& name) {
    Series* known = cache_[kind][slot].load(std::memory_order_acquire);
    return known ? *known : *(cache_[kind][slot] = &look_up(kind, name()));
  }
  template <class Transport>
  Series& of(Kind kind, const Transport* transport) {
    return of(kind, transport->bit, [&] { return transport->name; });
  }

 private:
  Series& look_up(Kind kind, std::string transport);

  const std::shared_ptr<Metrics> metrics_;
  const std::string peer_;
  std::atomic<Series*> cache_[kKinds][kSlots] = {};
};

// When a transfer was started, began to move bytes, and ended.
struct Timings {
  void begin() {
    if (began.load(std::memory_order_relaxed) == Instant{}) began = now();
  }
  // Returns the time since the start.
  Duration end() { return (ended = now()) - started; }

  const Instant started = now();
  std::atomic<Instant> began{};
  Instant ended;
};

}  // namespace ferry

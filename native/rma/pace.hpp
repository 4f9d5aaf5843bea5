#pragma once

#include <algorithm>
#include <atomic>

#include "base/clock.hpp"
#include "memory/layout.hpp"

namespace ferry {

// How fast one connection has moved its pieces lately, by which a `Peer` with several paths shares
// a transfer out. Its connection writes it, and any thread may read it.
class Pace {
 public:
  // A handshake takes a few round trips, which a piece must outlast to fill a long path.
  void note_handshake(Duration took) { piece_time_ = kPieceTime + took; }

  void note_piece(uint64_t nbytes, Instant sent) {
    Duration took = now() - std::max(sent, measured_at_.load());
    double kept = is_fresh() ? 0.75 : 0;
    nbytes_ = kept * nbytes_ + nbytes;
    seconds_ = kept * seconds_ + to_seconds(took);
    rate_ = nbytes_ / std::max(seconds_, 1e-6);
    // A network may let a short burst through at any speed, so the pieces only double.
    piece_bytes_ =
        std::min(rate_ * to_seconds(piece_time_), std::max<double>(2 * nbytes, piece_bytes_));
    late_ = took > 2 * piece_time_.load();
    measured_at_ = now();
  }

  // In bytes a second, or 0.
  double rate() const { return rate_; }
  bool is_fresh() const { return now() - measured_at_.load() < kFreshTime; }
  // Pieces that take about equally long let the paths end together.
  uint64_t piece_bytes() const { return std::clamp<double>(piece_bytes_, 16 * KiB, 4 * MiB); }
  // Whether a transfer would wait for this connection longer than it would gain by it.
  bool lags(double best_rate) const { return late_ && 8 * rate_ < best_rate; }

 private:
  static constexpr Duration kPieceTime = std::chrono::milliseconds(25);
  static constexpr Duration kFreshTime = std::chrono::seconds(5);

  double nbytes_ = 0, seconds_ = 0;
  std::atomic<double> rate_{0}, piece_bytes_{0};
  std::atomic<bool> late_{false};
  std::atomic<Duration> piece_time_{kPieceTime};
  std::atomic<Instant> measured_at_{};
};

}  // namespace ferry

#include "memory/parallel_copy.hpp"

#include <algorithm>

#include "base/threads.hpp"

namespace ferry {

// What a thread must get to copy to be worth waking.
constexpr uint64_t kBytesPerHand = 512 * KiB;
// Small enough to cancel promptly and to let the threads end together.
constexpr uint64_t kMaxPieceBytes = 1 * MiB;
constexpr Duration kLastPieceTime = std::chrono::microseconds(300);
constexpr size_t kMaxPieceBlocks = 1024;
// A device copies this much in about a millisecond, and each piece costs a wait.
constexpr uint64_t kDevicePieceBytes = 1024 * MiB;
// Source and destination together no longer fit a core's share of a usual last-level cache.
constexpr uint64_t kStreamingBytes = 12 * MiB;

Stores ParallelCopy::stores_for(uint64_t nbytes) {
  return nbytes >= kStreamingBytes ? Stores::kStreaming : Stores::kCached;
}

ParallelCopy::ParallelCopy(Terms terms, Workers& workers)
    : terms_(std::move(terms)), workers_(workers) {
  uint64_t nbytes = terms_.plan->nbytes();
  auto direct = [](const Layout* side) { return side->on_device() && !side->fine(); };
  if (direct(terms_.to) && direct(terms_.from)) {
    hands_ = 1;
    piece_bytes_ = kDevicePieceBytes;
    return;
  }
  uint64_t worthwhile =
      std::max(nbytes / kBytesPerHand, terms_.plan->block_count() / kMaxPieceBlocks);
  hands_ = std::clamp<uint64_t>(worthwhile, 1, workers.width());
  piece_bytes_ = std::min(kMaxPieceBytes, (nbytes / hands_ + 4 * KiB) / (4 * KiB) * (4 * KiB));
}

void ParallelCopy::start() {
  if (workers_.enlist(shared_from_this(), hands_)) return;
  while (step()) {
  }
}

void ParallelCopy::start_attended() {
  if (hands_ > 1) workers_.enlist(shared_from_this(), hands_ - 1);
}

void ParallelCopy::attend(const Gate& end, Instant deadline) {
  while (step()) {
    if (now() >= deadline) return;
  }
  for (Instant until = now() + kLastPieceTime; !end.done() && now() < until;) relax();
}

bool ParallelCopy::step() {
  thread_local Piece piece;
  std::unique_lock lock(mutex_);
  if (!dealing_) return false;
  ++copying_;
  Status status = attempt([&] {
    terms_.plan->deal(piece, piece_bytes_, kMaxPieceBlocks);
    dealing_ = !terms_.plan->dealt_out();
    lock.unlock();
    Gate::Pin pin(terms_.gate);
    if (!pin) throw Error(Code::kCancelled, "the destination was withdrawn");
    Gate::Pin source_pin(terms_.source_gate);
    if (terms_.source_gate && !source_pin)
      throw Error(Code::kCancelled, "the source was withdrawn");
    Cursor to(*terms_.to, piece.to), from(*terms_.from, piece.from);
    copy(to, from, piece.nbytes, terms_.source, terms_.stores);
  });
  if (Status source = terms_.check_source(); !source.ok()) status = std::move(source);

  if (!lock) lock.lock();
  if (!status.ok() && outcome_.ok()) {
    outcome_ = std::move(status);
    dealing_ = false;
  }
  if (--copying_ > 0 || dealing_) return dealing_;
  // Moved out, because the callbacks may hold what holds this copy.
  Terms terms = std::exchange(terms_, {});
  lock.unlock();
  terms.on_end(outcome_);
  return false;
}

}  // namespace ferry

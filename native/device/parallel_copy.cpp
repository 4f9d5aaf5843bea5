#include "device/parallel_copy.hpp"

#include <algorithm>

#include "base/threads.hpp"
#include "device/staging.hpp"
#include "memory/mapping.hpp"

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
// Bytes that wait for the guard stay in the core's cache, and are enough to be worth a system call.
constexpr uint64_t kBufferedBytes = 256 * KiB;

Stores ParallelCopy::stores_for(uint64_t nbytes) {
  return nbytes >= kStreamingBytes ? Stores::kStreaming : Stores::kCached;
}

ParallelCopy::ParallelCopy(Terms terms, Workers& workers)
    : terms_(std::move(terms)), workers_(workers) {
  uint64_t nbytes = terms_.plan->nbytes();
  auto direct = [](const Layout* side) { return side->on_device() && !side->fine(); };
  if (direct(terms_.to) && direct(&terms_.from->layout)) {
    between_devices_ = true;
    hands_ = 1;
    piece_bytes_ = kDevicePieceBytes;
    return;
  }
  uint64_t worthwhile =
      std::max(nbytes / kBytesPerHand, terms_.plan->block_count() / kMaxPieceBlocks);
  hands_ = std::clamp<uint64_t>(worthwhile, 1, workers.width());
  piece_bytes_ = std::min(kMaxPieceBytes, (nbytes / hands_ + 4 * KiB) / (4 * KiB) * (4 * KiB));
}

Status ParallelCopy::run(Terms terms, Workers& workers) {
  auto ended = std::make_shared<Operation>();
  terms.on_end = [ended](Status outcome) { ended->finish(std::move(outcome)); };
  auto copy = std::make_shared<ParallelCopy>(std::move(terms), workers);
  copy->start_attended();
  copy->attend(*ended, now() + kForever);
  ended->wait();
  return ended->outcome();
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

void ParallelCopy::copy_and_check(const Piece& piece) {
  Cursor to(*terms_.to, piece.to), from(terms_.from->layout, piece.from), copied = to;
  Status status =
      attempt([&] { copy(to, from, piece.nbytes, terms_.from->foreign, terms_.stores); });
  if (Status source = terms_.check_source(); !source.ok()) {
    status = std::move(source);
    attempt([&] { erase(copied, piece.nbytes); });
  }
  if (!status.ok()) throw Error(std::move(status));
}

void ParallelCopy::copy_while_guarded(const Piece& piece) {
  auto require = [](bool held) {
    if (!held) throw Error(Code::kCancelled, "the source was withdrawn");
  };
  Cursor to(*terms_.to, piece.to), from(terms_.from->layout, piece.from);
  bool by_processor = !terms_.to->raw() && !terms_.to->fine() && !terms_.to->on_device();
  auto store = [&](Cursor& in, uint64_t nbytes) {
    if (!by_processor) {
      require(terms_.guard.holds());
      return copy(to, in, nbytes, kHere, terms_.stores);
    }
    bool held = true;
    while (held && nbytes > 0) {
      iovec out = to.take_run(Cursor(in).take_run(nbytes).iov_len), run = in.take_run(out.iov_len);
      held =
          copy_while(static_cast<std::byte*>(out.iov_base), static_cast<std::byte*>(run.iov_base),
                     run.iov_len, terms_.guard, terms_.stores == Stores::kStreaming);
      nbytes -= run.iov_len;
    }
    finish_streaming();
    require(held);
  };
  if (by_processor && terms_.from->foreign == kHere && !terms_.from->layout.on_device())
    return store(from, piece.nbytes);
  // The kernel or a driver makes this copy, so the bytes wait for the guard in a buffer.
  thread_local Mapping on_host = Mapping::anonymous(kBufferedBytes);
  std::optional<DeviceStaging> on_device;
  if (between_devices_) on_device.emplace(terms_.to->device());
  Span room = on_device ? on_device->span() : Span::contiguous(on_host.data(), on_host.nbytes());
  SpanCursor buffer(room);
  for (uint64_t left = piece.nbytes, step; left > 0; left -= step) {
    step = std::min(left, room.nbytes);
    Cursor in = buffer.cursor(), out = in;
    copy(in, from, step, terms_.from->foreign);
    store(out, step);
  }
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
    Gate::Pin source_pin(terms_.from->gate);
    if (terms_.from->gate && !source_pin) throw Error(Code::kCancelled, "the source was withdrawn");
    terms_.guard.word ? copy_while_guarded(piece) : copy_and_check(piece);
  });
  if (!status.ok()) {
    if (Status source = terms_.check_source(); !source.ok()) status = std::move(source);
  }

  if (!lock) lock.lock();
  if (!status.ok() && outcome_.ok()) {
    outcome_ = std::move(status);
    dealing_ = false;
  }
  if (--copying_ > 0 || dealing_) return dealing_;
  // Moved out, because the callbacks may hold what holds this copy.
  Terms terms = std::exchange(terms_, {});
  lock.unlock();
  terms.from.reset();
  terms.on_end(outcome_);
  return false;
}

}  // namespace ferry

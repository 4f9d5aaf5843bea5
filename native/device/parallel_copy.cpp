#include "device/parallel_copy.hpp"

#include <algorithm>

#include "base/threads.hpp"
#include "device/driver.hpp"
#include "device/staging.hpp"
#include "memory/mapping.hpp"

namespace ferry {

// What a thread must get to copy to be worth waking.
constexpr uint64_t kBytesPerThread = 512 * KiB;
// Small enough to cancel promptly and to let the threads end together.
constexpr uint64_t kMaxPieceBytes = 1 * MiB;
constexpr Duration kLastPieceTime = std::chrono::microseconds(300);
constexpr size_t kMaxPieceBlocks = 1024;
// A device copies this much in about a millisecond, and each piece costs a wait.
constexpr uint64_t kDevicePieceBytes = 1024 * MiB;
constexpr uint64_t kPinnedPieceBytes = 64 * MiB;
// Without a kernel, short runs may have to pass through the host.
constexpr uint64_t kStagedPieceBytes = 16 * MiB;
constexpr size_t kMaxDevicePieceBlocks = 32 * 1024;
// Source and destination together no longer fit a core's share of a usual last-level cache.
constexpr uint64_t kStreamingBytes = 12 * MiB;
// Bytes that wait for the guard stay in the core's cache, and are enough to be worth a system call.
constexpr uint64_t kBufferedBytes = 256 * KiB;

namespace {

// The size of a piece if a device does the copy with no help from the processor, and otherwise 0.
uint64_t piece_bytes_on_device(const Layout& to, const CopySource& source, bool guarded) {
  const Layout& from = source.layout;
  if (!to.on_device() && !from.on_device()) return 0;
  Device::Kind kind = (to.on_device() ? to : from).device().kind;
  bool short_runs = to.has_short_runs() || from.has_short_runs();
  if (to.on_device() && from.on_device())
    return short_runs && !Driver::of(kind).has_kernels() ? kStagedPieceBytes : kDevicePieceBytes;
  if (short_runs || guarded || source.foreign) return 0;
  const Layout& on_host = to.on_device() ? from : to;
  for (size_t i = 0; i < on_host.size(); ++i) {
    if (!is_pinned(on_host[i], kind)) return 0;
  }
  return kPinnedPieceBytes;
}

}  // namespace

Stores ParallelCopy::stores_for(uint64_t nbytes) {
  return nbytes >= kStreamingBytes ? Stores::kStreaming : Stores::kCached;
}

ParallelCopy::ParallelCopy(Params params, Workers& workers)
    : params_(std::move(params)), workers_(workers), piece_blocks_(kMaxPieceBlocks) {
  uint64_t nbytes = params_.plan->nbytes();
  between_devices_ = params_.to->on_device() && params_.from->layout.on_device();
  piece_bytes_ = piece_bytes_on_device(*params_.to, *params_.from, params_.guard.word != nullptr);
  if (piece_bytes_ > 0) {
    threads_wanted_ = 1;
    piece_blocks_ = kMaxDevicePieceBlocks;
    return;
  }
  uint64_t worthwhile =
      std::max(nbytes / kBytesPerThread, params_.plan->block_count() / kMaxPieceBlocks);
  threads_wanted_ = std::clamp<uint64_t>(worthwhile, 1, workers.width());
  piece_bytes_ =
      std::min(kMaxPieceBytes, (nbytes / threads_wanted_ + 4 * KiB) / (4 * KiB) * (4 * KiB));
}

Status ParallelCopy::run(Params params, Workers& workers) {
  auto ended = std::make_shared<Operation>();
  params.on_end = [ended](Status outcome) { ended->finish(std::move(outcome)); };
  auto copy = std::make_shared<ParallelCopy>(std::move(params), workers);
  copy->start_inline();
  copy->run_inline(*ended, now() + kForever);
  ended->wait();
  return ended->outcome();
}

void ParallelCopy::start() {
  if (workers_.submit(shared_from_this(), threads_wanted_)) return;
  while (step()) {
  }
}

void ParallelCopy::start_inline() {
  if (threads_wanted_ > 1) workers_.submit(shared_from_this(), threads_wanted_ - 1);
}

void ParallelCopy::run_inline(const Gate& end, Instant deadline) {
  while (step()) {
    if (now() >= deadline) return;
  }
  for (Instant until = now() + kLastPieceTime; !end.done() && now() < until;) relax();
}

void ParallelCopy::copy_piece(const Piece& piece) {
  Cursor to(*params_.to, piece.to), from(params_.from->layout, piece.from);
  if (!params_.from->bounce) return copy_under_pins(to, from, piece.nbytes);
  for (uint64_t left = piece.nbytes; left > 0;) {
    DeviceBounce::Readable bounced = params_.from->bounce->take(from, left);
    Extent whole{0, bounced.layout.nbytes()};
    Cursor in(bounced.layout, {&whole, 1});
    copy_under_pins(to, in, whole.length);
    left -= whole.length;
  }
}

void ParallelCopy::copy_under_pins(Cursor& to, Cursor& from, uint64_t nbytes) {
  Gate::Pin pin(params_.gate);
  if (!pin) throw Error(Code::kCancelled, "the destination was withdrawn");
  params_.expiry.check();
  Gate::Pin source_pin(params_.from->gate);
  if (params_.from->gate && !source_pin) throw Error(Code::kCancelled, "the source was withdrawn");
  params_.guard.word ? copy_while_guarded(to, from, nbytes) : copy_and_check(to, from, nbytes);
}

void ParallelCopy::copy_and_check(Cursor& to, Cursor& from, uint64_t nbytes) {
  Cursor copied = to;
  Status status = attempt(
      [&] { copy(to, from, nbytes, params_.from->foreign, params_.stores, Kernels::kAllow); });
  if (Status source = params_.check_source(); !source.ok()) {
    status = std::move(source);
    attempt([&] { erase(copied, nbytes); });
  }
  if (!status.ok()) throw Error(std::move(status));
}

void ParallelCopy::copy_while_guarded(Cursor& to, Cursor& from, uint64_t total) {
  auto require = [](bool held) {
    if (!held) throw Error(Code::kCancelled, "the source was withdrawn");
  };
  bool by_processor =
      !params_.to->raw() && !params_.to->has_short_runs() && !params_.to->on_device();
  auto store = [&](Cursor& in, uint64_t nbytes) {
    if (!by_processor) {
      require(params_.guard.holds());
      return copy(to, in, nbytes, kHere, params_.stores, Kernels::kAllow);
    }
    bool held = true;
    while (held && nbytes > 0) {
      iovec out = to.take_run(Cursor(in).take_run(nbytes).iov_len), run = in.take_run(out.iov_len);
      held =
          copy_while(static_cast<std::byte*>(out.iov_base), static_cast<std::byte*>(run.iov_base),
                     run.iov_len, params_.guard, params_.stores == Stores::kStreaming);
      nbytes -= run.iov_len;
    }
    finish_streaming();
    require(held);
  };
  if (by_processor && params_.from->foreign == kHere && !params_.from->layout.on_device())
    return store(from, total);
  // The kernel or a driver makes this copy, so the bytes wait for the guard in a buffer.
  thread_local Mapping on_host = Mapping::anonymous(kBufferedBytes);
  std::optional<DeviceStaging> on_device;
  if (between_devices_) on_device.emplace(params_.to->device());
  Span room = on_device ? on_device->span() : Span::contiguous(on_host.data(), on_host.nbytes());
  SpanCursor buffer(room);
  for (uint64_t left = total, step; left > 0; left -= step) {
    step = std::min(left, room.nbytes);
    Cursor in = buffer.cursor(), out = in;
    copy(in, from, step, params_.from->foreign, Stores::kCached, Kernels::kAllow);
    store(out, step);
  }
}

bool ParallelCopy::step() {
  thread_local Piece piece;
  std::unique_lock lock(mutex_);
  if (!issuing_) return false;
  ++copying_;
  Status status = attempt([&] {
    params_.plan->next_chunk(piece, piece_bytes_, piece_blocks_);
    issuing_ = !params_.plan->exhausted();
    lock.unlock();
    copy_piece(piece);
  });
  if (!status.ok()) {
    if (Status source = params_.check_source(); !source.ok()) status = std::move(source);
  }

  if (!lock) lock.lock();
  if (!status.ok() && outcome_.ok()) {
    outcome_ = std::move(status);
    issuing_ = false;
  }
  if (--copying_ > 0 || issuing_) return issuing_;
  // Moved out, because the callbacks may hold what holds this copy.
  Params params = std::exchange(params_, {});
  lock.unlock();
  params.from.reset();
  params.on_end(outcome_);
  return false;
}

}  // namespace ferry

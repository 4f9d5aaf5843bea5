#include "storage/file_transfer.hpp"

#include <algorithm>
#include <list>

#include "base/log.hpp"
#include "base/threads.hpp"
#include "device/parallel_copy.hpp"

namespace ferry {

// A cancel waits for the batch that is running.
constexpr uint64_t kMaxCufileBatchBytes = 64 * MiB;

std::string Route::name() const {
  constexpr const char* kCarriers[] = {"inline", "threads", "io_uring"};
  return std::string(gpu_direct ? "gpudirect+"
                     : direct   ? "direct+"
                                : "cached+") +
         kCarriers[static_cast<int>(carrier)];
}

FileTransfer::FileTransfer(TransferRequest request, Options options,
                           std::shared_ptr<PeerSeries> series)
    : options_(options),
      series_(std::move(series)),
      direction_(request.direction),
      local_(std::move(request.local)),
      unfinished_bytes_(request.plan.nbytes()) {
  request.plan.next_chunk(blocks_, UINT64_MAX, SIZE_MAX);
  for (const Extent& range : file_ranges()) {
    low_ = std::min(low_, range.offset);
    high_ = std::max(high_, range.offset + range.length);
  }
  exhausted_ = blocks_.nbytes == 0;
}

uint64_t FileTransfer::nbytes() const { return std::min(blocks_.nbytes, file_end_ - low_); }

void FileTransfer::settle() {
  open_to_caller();
  if (options_.ready) options_.ready->finish({Code::kCancelled, "its transfer has ended"});
  Route used = route();
  size_t slot = static_cast<size_t>(used.carrier) << 2 | used.gpu_direct << 1 | used.direct;
  series_
      ->of(writes() ? PeerSeries::kFileWrite : PeerSeries::kFileRead, slot,
           [&] { return used.name(); })
      .record(outcome().code, nbytes(), timings_.end());
}

void FileTransfer::set_route(Route route, Inode& inode, Bounces& bounces, uint64_t chunk_bytes,
                             uint64_t registered_chunk_bytes, std::atomic<uint64_t>& progress) {
  direct_ = route.direct;
  carrier_ = route.carrier;
  gpu_direct_ = route.gpu_direct;
  progress_ = &progress;
  params_ = {&inode,           &bounces,
             &local_,          direction_,
             chunk_bytes,      ParallelCopy::stores_for(blocks_.nbytes),
             route.gpu_direct, registered_chunk_bytes};
}

bool FileTransfer::next_chunk(Share& share) {
  if (exhausted()) return false;
  share.pin.emplace(this);
  std::unique_lock lock(issuing_);
  if (!*share.pin || exhausted_) {
    lock.unlock();
    share.pin.reset();
    return false;
  }
  timings_.begin();
  share.transfer = shared_from_this();
  Status status = attempt([&] {
    cut(share.chunk);
    lock.unlock();
    share.chunk.prepare();
  });
  if (status.ok()) return true;
  if (lock) lock.unlock();
  retire(share, std::move(status));
  return false;
}

void FileTransfer::cut(Chunk& chunk) {
  const Extent& block = file_ranges()[next_block_];
  uint64_t local_offset = (writes() ? blocks_.from : blocks_.to)[next_block_].offset;
  Extent rest{block.offset + issued_of_next_, block.length - issued_of_next_};
  issued_of_next_ += chunk.cut(params_, rest, local_offset + issued_of_next_, direct_);
  if (issued_of_next_ < block.length) return;
  issued_of_next_ = 0;
  exhausted_ = ++next_block_ == file_ranges().size();
}

void FileTransfer::complete(Share& share, int64_t result) {
  FileTransfer& transfer = *share.transfer;
  transfer.progress_->fetch_add(1, std::memory_order_relaxed);
  Status status;
  if (!transfer.closed()) status = attempt([&] { transfer.conclude(share.chunk, result); });
  retire(share, std::move(status));
}

void FileTransfer::conclude(Chunk& chunk, int64_t result) {
  std::string refusal;
  if (chunk.direct() && (result == -EINVAL || result == -EOPNOTSUPP)) {
    refusal = "the file system refused direct I/O: " + errno_text(-result);
    if (options_.insists_on_direct) throw Error(Code::kUnavailable, refusal);
  }
  uint64_t moved = chunk.conclude(result);
  if (!refusal.empty()) {
    log(Level::kInfo, "a file goes through the page cache, since " + refusal);
    params_.inode->give_up_direct(std::move(refusal));
    direct_ = false;
  }
  if (gpu_direct_) gpu_direct_ = params_.inode->gpu_direct().usable();
  if (moved < chunk.length()) {
    if (!options_.may_end_early) throw Error(Code::kOutOfRange, "the file shrank during the read");
    std::lock_guard lock(issuing_);
    file_end_ = std::min(file_end_.load(), chunk.offset() + moved);
  }
  if ((unfinished_bytes_ -= chunk.length()) == 0) finish({});
}

void FileTransfer::retire(Share& share, Status status) {
  std::shared_ptr<FileTransfer> transfer = std::move(share.transfer);
  if (!status.ok()) transfer->finish(std::move(status));
  // Once the pin is gone, so may be the owner of the bounce buffers.
  share.chunk.release();
  share.pin.reset();
}

bool FileTransfer::step() {
  Share share;
  if (!next_chunk(share)) return false;
  if (share.chunk.batches_with(share.chunk)) run_batch(share);
  complete(share, share.chunk.call());
  return !exhausted();
}

// Moves `first` together with the chunks that follow it, and completes those.
void FileTransfer::run_batch(Share& first) {
  std::list<Share> others;
  attempt([&] {
    std::vector<Chunk*> batch{&first.chunk};
    for (uint64_t nbytes = first.chunk.length();
         nbytes < kMaxCufileBatchBytes && batch.size() < cufile::kMaxBatchRequests;) {
      Share& next = others.emplace_back();
      if (!next_chunk(next) || !next.chunk.batches_with(first.chunk)) break;
      batch.push_back(&next.chunk);
      nbytes += next.chunk.length();
    }
    Chunk::call_together(batch);
  });
  for (Share& share : others) {
    if (share.transfer) complete(share, share.chunk.call());
  }
}

void FileTransfer::progress(Instant deadline) {
  if (!options_.blocking || carrier_ == Carrier::kRing || !turn_.wait_until(deadline)) return;
  while (step()) {
    if (now() >= deadline) return;
  }
  for (Instant until = now() + kSpin; !done() && now() < until;) relax();
}

}  // namespace ferry

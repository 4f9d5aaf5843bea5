#include "storage/disk.hpp"

#include <algorithm>

#include "base/threads.hpp"

namespace ferry {
namespace {

constexpr Duration kTick = std::chrono::milliseconds(50);
// Larger requests gain nothing, as the block layer splits them.
constexpr uint64_t kDiskChunkBytes = 1 * MiB;
// A ring's thread only has to copy what bounces, so it serves far more than a copier does.
constexpr uint64_t kBytesPerRing = 16 * MiB;
constexpr unsigned kMaxRings = 4;
constexpr size_t kBlocksPerThread = 256;

struct Disks {
  std::mutex mutex;
  std::map<Disk::Limits, std::weak_ptr<Disk>> by_limits;
};

}  // namespace

std::shared_ptr<Disk> Disk::shared(const Limits& limits) {
  Disks& disks = per_process<Disks>();
  std::lock_guard lock(disks.mutex);
  std::shared_ptr<Disk> disk = disks.by_limits[limits].lock();
  if (!disk) disks.by_limits[limits] = disk = std::make_shared<Disk>(limits);
  return disk;
}

Disk::Disk(const Limits& limits)
    : limits_(limits),
      copiers_(std::min({core_count(), limits.threads_wanted, limits.waiting_threads})),
      waiters_(limits.waiting_threads),
      rings_(limits.ring_depth) {}

Disk::~Disk() {
  stop_.finish({});
  if (timekeeper_.joinable()) timekeeper_.join();
  copiers_.stop();
  waiters_.stop();
}

std::optional<std::string> Disk::why_no_ring() {
  return limits_.use_ring ? rings_.why_unavailable() : "it was switched off";
}

unsigned Disk::threads_for(const FileTransfer& transfer) const {
  // File systems let one thread at a time write to a file's cache.
  if (transfer.writes()) return 1;
  uint64_t worthwhile = std::max(transfer.nbytes() / limits_.bytes_per_thread,
                                 transfer.file_ranges().size() / kBlocksPerThread);
  return std::clamp<uint64_t>(worthwhile, 1, copiers_.width());
}

Disk::Launch Disk::route(const std::shared_ptr<FileTransfer>& transfer, Inode& inode, bool direct,
                         Load load) {
  uint64_t nbytes = transfer->nbytes(), chunk_bytes = kDiskChunkBytes;
  uint64_t threads_wanted = 0;
  if (load == Load::kCopying) {
    threads_wanted = threads_for(*transfer);
    chunk_bytes = round_up(nbytes / threads_wanted + 1, 4 * KiB);
  }
  chunk_bytes = std::min({chunk_bytes, limits_.chunk_bytes, Bounces::kMaxBytes});
  if (load == Load::kWaiting) {
    uint64_t chunks = std::max(transfer->file_ranges().size(), (nbytes - 1) / chunk_bytes + 1);
    uint64_t useful = limits_.threads_wanted * chunk_bytes / (nbytes / chunks);
    threads_wanted = std::min<uint64_t>({chunks, useful, waiters_.width()});
  }

  Device device = transfer->local().device();
  bool gpu_direct =
      direct && device.kind == Device::kCuda && inode.gpu_direct().open(inode.direct(), device);
  Carrier carrier = Carrier::kThreads;
  if (threads_wanted == 1 && transfer->options().blocking) {
    carrier = Carrier::kCaller;
  } else if (load == Load::kWaiting && !gpu_direct && !why_no_ring()) {
    carrier = Carrier::kRing;
    threads_wanted =
        std::clamp<uint64_t>(nbytes / kBytesPerRing, 1, std::min(copiers_.width(), kMaxRings));
  }
  transfer->set_route({direct, carrier, gpu_direct}, inode, bounces_, chunk_bytes,
                      std::min(limits_.chunk_bytes, cufile::kMaxRequestBytes), progress_);

  return [=, this] {
    if (carrier == Carrier::kCaller) return transfer->open_to_caller();
    watch(transfer);
    if (carrier == Carrier::kRing) return rings_.submit(transfer, threads_wanted);
    launch_on_threads(transfer, load == Load::kCopying ? copiers_ : waiters_, threads_wanted);
  };
}

void Disk::launch_on_threads(const std::shared_ptr<FileTransfer>& transfer, Workers& workers,
                             unsigned threads_wanted) {
  if (transfer->options().blocking) {
    workers.submit(transfer, threads_wanted - 1);
    transfer->open_to_caller();
  } else if (!workers.submit(transfer, threads_wanted)) {
    throw Error(Code::kUnavailable, "cannot start a thread");
  }
}

void Disk::watch(const std::shared_ptr<FileTransfer>& transfer) {
  if (transfer->options().timeout >= kForever) return;
  std::lock_guard lock(mutex_);
  if (!timekeeper_.joinable()) timekeeper_ = start_thread("ferry-timers", [this] { keep_time(); });
  // The first tick may come at once, so it does not count.
  watched_.push_back({transfer, -kTick});
}

// Any chunk that ends is progress for all, since a transfer that waits its turn is not stuck. Time
// is counted in ticks, so that a process that was stopped for a while times nothing out.
void Disk::keep_time() {
  for (uint64_t seen = 0; !stop_.wait_until(now() + kTick);) {
    uint64_t progress = progress_.load(std::memory_order_relaxed);
    bool stalled = std::exchange(seen, progress) == progress;
    std::vector<std::shared_ptr<FileTransfer>> expired;
    attempt([&] {
      std::lock_guard lock(mutex_);
      for (Watched& each : watched_) {
        each.stalled = stalled ? each.stalled + kTick : Duration::zero();
        auto transfer = each.transfer.lock();
        if (!transfer || transfer->closed()) {
          each.transfer.reset();
        } else if (each.stalled > transfer->options().timeout) {
          expired.push_back(std::move(transfer));
        }
      }
      std::erase_if(watched_, [](const Watched& each) { return each.transfer.expired(); });
    });
    for (const auto& transfer : expired) {
      attempt([&] { transfer->finish({Code::kTimeout, "the disk made no progress in time"}); });
    }
  }
}

}  // namespace ferry

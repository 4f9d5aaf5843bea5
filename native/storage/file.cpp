#include "storage/file.hpp"

#include <unistd.h>

#include <algorithm>

#include "base/threads.hpp"
#include "storage/residency.hpp"

namespace ferry {
namespace {

// Smaller reads gain more from the kernel's read-ahead than they lose by its copy.
constexpr uint64_t kDirectReadBytes = 4 * MiB;
constexpr size_t kDirectReadBlocks = 8;
// The cache takes smaller writes sooner than a disk does.
constexpr uint64_t kDirectWriteBytes = 32 * MiB;
constexpr uint64_t kDirectWriteBlockBytes = 1 * MiB;
constexpr uint64_t kReserveBytes = 4 * MiB;
constexpr uint64_t kLargestFile = INT64_MAX;

const char* extent_name(Direction direction) {
  return direction == Direction::kRead ? "file" : "largest possible file";
}

// Does nothing for a transfer that has ended. While it is pinned, its disk is still there.
template <class Work>
void fail_on_error(FileTransfer& transfer, const Work& work) {
  Gate::Pin pin(&transfer);
  if (!pin) return;
  if (Status status = attempt(work); !status.ok()) transfer.finish(std::move(status));
}

}  // namespace

// Keeps the descriptors and the disk from going away.
class File::Use {
 public:
  explicit Use(File& file) : pin_(&file) {
    if (!pin_) throw Error(Code::kClosed, "the file is closed");
  }

 private:
  Pin pin_;
};

File::File(int fd, std::optional<bool> direct, const Disk::Limits& limits)
    : inode_(fd), direct_(direct), disk_(Disk::shared(limits)) {
  if (direct == true && !inode_.open_direct()) {
    throw Error(Code::kUnavailable, *inode_.why_not_direct());
  }
}

uint64_t File::size() {
  Use use(*this);
  return inode_.size();
}

std::optional<Route> File::last_route() {
  std::lock_guard lock(mutex_);
  if (!last_) return std::nullopt;
  return last_->route();
}

bool File::is_cached(Extent range) {
  Use use(*this);
  return mostly_cached(inode_, {&range, 1}, range.length).value_or(false);
}

std::optional<std::string> File::why_not_direct() {
  Use use(*this);
  if (direct_ == false) return "the file was opened with direct=False";
  if (!direct_ && inode_.in_memory()) return "the file system keeps its files in memory";
  return inode_.why_not_direct();
}

std::optional<std::string> File::why_no_ring() {
  Use use(*this);
  return disk_->why_no_ring();
}

void File::require_access(Direction direction) const {
  if (closed()) throw Error(Code::kClosed, "the file is closed");
  bool writes = direction == Direction::kWrite;
  if (writes ? inode_.writable() : inode_.readable()) return;
  throw Error(Code::kDenied,
              writes ? "the file is open for reading only" : "the file is open for writing only");
}

TransferRequest File::request_range(Direction direction, Layout local, int64_t offset,
                                    bool may_end_early) {
  require_access(direction);
  if (offset < 0) {
    throw Error(Code::kOutOfRange, "the offset " + std::to_string(offset) + " is negative");
  }
  uint64_t end = direction == Direction::kRead ? size() : kLargestFile;
  if (!may_end_early) {
    return TransferRequest::of_range(direction, std::move(local), offset, end,
                                     extent_name(direction));
  }
  int64_t first = 0, there = std::min<uint64_t>(offset, end);
  int64_t length = std::min<uint64_t>(local.nbytes(), end - there);
  return TransferRequest::of_blocks(direction, std::move(local),
                                    {{&first, 1}, {&there, 1}, {&length, 1}}, end);
}

TransferRequest File::request_blocks(Direction direction, Layout local,
                                     const TransferRequest::Blocks& blocks) {
  require_access(direction);
  uint64_t end = direction == Direction::kRead ? size() : kLargestFile;
  return TransferRequest::of_blocks(direction, std::move(local), blocks, end,
                                    extent_name(direction));
}

Disk::Launch File::route(const std::shared_ptr<FileTransfer>& transfer) {
  std::span<const Extent> ranges = transfer->file_ranges();
  uint64_t nbytes = transfer->nbytes();
  bool direct = direct_ ? *direct_ : inode_.prefers_direct() && inode_.open_direct();
  bool waits = direct;
  if (!direct && transfer->writes()) {
    direct = waits = !direct_ && nbytes >= kDirectWriteBytes &&
                     nbytes / ranges.size() >= kDirectWriteBlockBytes &&
                     !mostly_cached(inode_, ranges, nbytes).value_or(false) && inode_.open_direct();
  } else if (!direct && (nbytes >= kDirectReadBytes || ranges.size() >= kDirectReadBlocks)) {
    waits = !mostly_cached(inode_, ranges, nbytes).value_or(true);
    direct = waits && !direct_ && inode_.open_direct();
  } else if (!direct) {
    // Not worth a look at the cache. In the background, many such reads may be waiting at once.
    waits = !transfer->options().blocking && !inode_.in_memory();
  }
  // File systems run direct writes that extend a file one at a time.
  if (direct && transfer->writes() && ranges.size() == 1 && nbytes >= kReserveBytes) {
    inode_.reserve(ranges[0].offset, nbytes);
  }
  return disk_->route(transfer, inode_, direct,
                      waits ? Disk::Load::kWaiting : Disk::Load::kCopying);
}

std::shared_ptr<FileTransfer> File::start(TransferRequest request, FileTransfer::Options options) {
  Use use(*this);
  options.insists_on_direct = direct_ == true;
  request.note_written();
  auto transfer = std::make_shared<FileTransfer>(std::move(request), options, series_);
  if (options.may_go_unseen && transfer->writes()) transfer->report_failure_to(failures_);
  if (transfer->nbytes() == 0) {
    transfer->finish({});
    return transfer;
  }
  Disk::Launch launch = route(transfer);
  Transfers& list = transfer->writes() ? writes_ : reads_;
  std::unique_lock lock(mutex_);
  auto place = list.insert(list.end(), transfer);
  last_ = transfer;
  lock.unlock();
  transfer->when_done([self = shared_from_this(), &list, place] {
    std::lock_guard lock(self->mutex_);
    list.erase(place);
  });
  launch_in_turn(transfer, launch);
  return transfer;
}

void File::launch_in_turn(const std::shared_ptr<FileTransfer>& transfer,
                          const Disk::Launch& launch) {
  fail_on_error(*transfer, [&] {
    auto turn = transfer->writes() ? write_order_.admit(transfer, transfer->span()) : nullptr;
    std::shared_ptr<Operation> ready = transfer->options().ready;
    if (!turn && !ready) return launch();
    auto launch_now = [transfer, launch, ready] {
      fail_on_error(*transfer, [&] {
        if (ready) require(ready->outcome());
        launch();
      });
    };
    auto launch_when_ready = [ready, launch_now] {
      ready ? ready->when_done(launch_now) : launch_now();
    };
    turn ? turn->when_done(launch_when_ready) : launch_when_ready();
  });
}

std::vector<std::shared_ptr<Operation>> File::pending_writes() {
  std::lock_guard lock(mutex_);
  return {writes_.begin(), writes_.end()};
}

std::shared_ptr<Operation> File::start_sync() {
  Use use(*this);
  auto sync = std::make_shared<Operation>();
  sync->report_failure_to(failures_);
  auto descriptor = std::make_shared<UniqueFd>(duplicate(inode_.cached()));
  start_thread("ferry-sync", [sync, descriptor, earlier = pending_writes(), failures = failures_] {
    Status status;
    for (const auto& write : earlier) {
      write->wait();
      if (!status.ok() || write->outcome().ok()) continue;
      status = write->outcome();
      status.cause = "a write before it failed: " + status.cause;
    }
    if (fsync(descriptor->get()) != 0 && status.ok()) status = file_status(errno);
    descriptor->reset();
    // A sync that has been given up leaves the failures to the next one.
    Pin pin(sync.get());
    if (!pin) return;
    if (Status unseen = failures->take(); status.ok()) status = std::move(unseen);
    sync->finish(std::move(status));
  }).detach();
  return sync;
}

void File::close() {
  std::call_once(closing_, [this] {
    Gate::close();
    wait();
    std::unique_lock lock(mutex_);
    Transfers unfinished = reads_;
    unfinished.insert(unfinished.end(), writes_.rbegin(), writes_.rend());
    lock.unlock();
    for (const auto& each : unfinished) each->finish({Code::kCancelled, "the file was closed"});
    for (const auto& each : unfinished) each->wait();
    inode_.close();
    disk_.reset();
  });
}

}  // namespace ferry

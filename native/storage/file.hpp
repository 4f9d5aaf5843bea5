#pragma once

#include <list>

#include "storage/disk.hpp"
#include "storage/write_order.hpp"

namespace ferry {

// An open file with its unfinished work. Any thread may use it. It must be closed before it ends.
class File final : private Gate, public std::enable_shared_from_this<File> {
 public:
  // With `direct` empty, each request takes the faster way or, if `fd` has O_DIRECT, direct I/O for
  // as long as that works.
  File(int fd, std::optional<bool> direct, const Disk::Limits& limits);

  using Gate::closed;
  uint64_t size();
  // The route of the request started last.
  std::optional<Route> last_route();
  // Whether the page cache has most of the range, as far as can be told.
  bool is_cached(Extent range);
  std::optional<std::string> why_not_direct();
  std::optional<std::string> why_no_ring();
  std::optional<std::string> why_no_gpu_direct() { return inode_.gpu_direct().why_not(); }

  // The `request_` methods validate a request, and throw if it is bad.
  TransferRequest request_range(Direction direction, Layout local, int64_t offset,
                                bool may_end_early);
  TransferRequest request_blocks(Direction direction, Layout local,
                                 const TransferRequest::Blocks& blocks);

  // A write waits for the earlier ones that it may overlap.
  std::shared_ptr<FileTransfer> start(TransferRequest request, FileTransfer::Options options);
  // Makes durable all that was written or started before, and fails if any of that failed unseen by
  // the user. A sync uses no user memory, so it can be given up at any time.
  std::shared_ptr<Operation> start_sync();
  std::vector<std::shared_ptr<Operation>> pending_writes();
  UnseenFailures& failures() { return *failures_; }
  // Cancels the transfers and waits for their chunks in flight.
  void close();

  // Call it before the first transfer, or transfers count in the process-wide metrics.
  void count_in(std::shared_ptr<Metrics> metrics) {
    series_ = std::make_shared<PeerSeries>(std::move(metrics), "");
  }

 private:
  class Use;
  using Transfers = std::list<std::shared_ptr<FileTransfer>>;

  void require_access(Direction direction) const;
  Disk::Launch route(const std::shared_ptr<FileTransfer>& transfer);
  void launch_in_turn(const std::shared_ptr<FileTransfer>& transfer, const Disk::Launch& launch);

  Inode inode_;
  const std::optional<bool> direct_;
  std::shared_ptr<Disk> disk_;
  WriteOrder write_order_;
  const std::shared_ptr<UnseenFailures> failures_ = std::make_shared<UnseenFailures>();

  std::shared_ptr<PeerSeries> series_ = std::make_shared<PeerSeries>(Metrics::of_process(), "");

  std::mutex mutex_;
  Transfers reads_;
  Transfers writes_;  // In the order of their starts.
  std::shared_ptr<FileTransfer> last_;
  std::once_flag closing_;
};

}  // namespace ferry

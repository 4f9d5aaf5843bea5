#pragma once

#include <optional>

#include "base/gate.hpp"
#include "base/metrics.hpp"
#include "base/workers.hpp"
#include "storage/chunk.hpp"

namespace ferry {

// Who makes a transfer's system calls.
enum class Carrier : uint8_t { kCaller, kThreads, kRing };

struct Route {
  bool direct = false;
  Carrier carrier = Carrier::kCaller;
  bool gpu_direct = false;

  // Such as "direct+io_uring".
  std::string name() const;
};

// One request to a file, split into chunks that any thread may take. The file stays open until the
// transfer is done.
class FileTransfer final : public Operation,
                           public Job,
                           public std::enable_shared_from_this<FileTransfer> {
 public:
  struct Options {
    Duration timeout = kForever;
    bool blocking = false;       // The caller waits for it, and so can do its work.
    bool may_end_early = false;  // The end of the file is no error. For one range only.
    bool insists_on_direct = false;
    bool may_go_unseen = false;  // Its user may never ask for its outcome.
    // If set, the buffers may be touched only once this has succeeded.
    std::shared_ptr<Operation> ready;
  };

  // A chunk that a thread has taken. It keeps the transfer from being done.
  struct Share {
    Chunk chunk;
    std::shared_ptr<FileTransfer> transfer;
    std::optional<Gate::Pin> pin;
  };

  FileTransfer(TransferRequest request, Options options, std::shared_ptr<PeerSeries> series);

  const Options& options() const { return options_; }
  bool writes() const { return direction_ == Direction::kWrite; }
  std::span<const Extent> file_ranges() const { return writes() ? blocks_.to : blocks_.from; }
  // The stretch of the file from its first byte to its last.
  Extent span() const { return {low_, high_ - low_}; }
  // The bytes moved. Valid once the transfer is done.
  uint64_t nbytes() const;
  Route route() const { return {direct_, carrier_, gpu_direct_}; }
  const Layout& local() const { return local_; }

  // Call it before the first `next_chunk`.
  void set_route(Route route, Inode& inode, Bounces& bounces, uint64_t chunk_bytes,
                 uint64_t registered_chunk_bytes, std::atomic<uint64_t>& progress);
  // Lets the caller that runs the transfer inline, if any, begin to take chunks.
  void open_to_caller() { turn_.finish({}); }

  bool exhausted() const { return exhausted_ || closed(); }
  // False if there is nothing left. Otherwise `complete` must follow, with the call's result.
  bool next_chunk(Share& share);
  static void complete(Share& share, int64_t result);

  const Timings* timings() const override { return &timings_; }
  bool step() override;
  void progress(Instant deadline) override;

 private:
  Status confirm() const override { return local_.check_in_place(); }
  void settle() override;
  void run_batch(Share& first);
  void cut(Chunk& chunk);
  void conclude(Chunk& chunk, int64_t result);
  static void retire(Share& share, Status status);

  const Options options_;
  const std::shared_ptr<PeerSeries> series_;
  Timings timings_;
  const Direction direction_;
  const Layout local_;
  Piece blocks_;
  uint64_t low_ = UINT64_MAX;
  uint64_t high_ = 0;

  Chunk::Params params_{};
  std::atomic<uint64_t>* progress_ = nullptr;
  Carrier carrier_ = Carrier::kCaller;
  std::atomic<bool> direct_{false};
  std::atomic<bool> gpu_direct_{false};
  Operation turn_;
  std::atomic<bool> exhausted_{false};
  std::atomic<uint64_t> unfinished_bytes_;
  std::atomic<uint64_t> file_end_{UINT64_MAX};

  std::mutex issuing_;
  size_t next_block_ = 0;
  uint64_t issued_of_next_ = 0;
};

}  // namespace ferry

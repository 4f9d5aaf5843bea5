#pragma once

#include <condition_variable>
#include <deque>
#include <map>

#include "storage/file_transfer.hpp"

namespace ferry {

// Separate transfers, whose ends are collected in the order in which they come.
class Batch : public std::enable_shared_from_this<Batch> {
 public:
  struct Ending {
    int64_t cookie;
    Status outcome;
    uint64_t nbytes;
  };

  void add(int64_t cookie, const std::shared_ptr<FileTransfer>& transfer);
  // For an entry that could not be started.
  void add_failure(int64_t cookie, Status outcome);
  // Counts the entries that are running, or have ended and not been taken.
  size_t size();

  // Waits until `count` can be taken or none is running, and says whether it came to that.
  bool wait_until(size_t count, Instant deadline);
  std::vector<Ending> take(size_t most);
  // Ends and forgets every entry, and returns once none touches its buffer.
  void cancel();

 private:
  void record(Ending ending);

  std::mutex mutex_;
  std::condition_variable enough_;
  size_t fewest_awaited_ = SIZE_MAX;
  std::map<const FileTransfer*, std::shared_ptr<FileTransfer>> running_;
  std::deque<Ending> ended_;
};

}  // namespace ferry

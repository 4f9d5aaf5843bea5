#pragma once

#include "device/staging.hpp"
#include "memory/transfer_request.hpp"
#include "storage/bounces.hpp"
#include "storage/inode.hpp"

namespace ferry {

// What one system call moves: adjacent bytes of a file, in place or through a bounce buffer.
class Chunk {
 public:
  // What all chunks of a transfer have in common.
  struct Params {
    Inode* inode;
    Bounces* bounces;
    const Layout* local;
    Direction direction;
    uint64_t max_bytes;
    Stores stores;
    bool gpu_direct;
    uint64_t max_registered_bytes;  // In place of `max_bytes`, for libcufile and registered memory.
  };

  // Takes as much from the front of `in_file` as suits one call, and returns how much.
  uint64_t cut(const Params& params, Extent in_file, uint64_t local_offset, bool direct);
  // Gets the bounce buffer if there is to be one, and fills it for a write.
  void prepare();

  // The arguments of the call.
  bool writes() const { return params_->direction == Direction::kWrite; }
  int fd() const { return direct_ ? params_->inode->direct() : params_->inode->cached(); }
  std::span<const iovec> runs() const { return runs_; }
  uint64_t start() const { return offset_ - lead_; }
  // Makes the system call on this thread, and returns a count or a negated errno.
  int64_t call();
  // Whether libcufile can move both chunks in one batch.
  bool batches_with(const Chunk& other) const {
    return gpu_ && gpu_ == other.gpu_ && request_.registered && other.request_.registered;
  }
  // Moves chunks for which that holds. `call` then only returns the result.
  static void call_together(std::span<Chunk* const> chunks);

  bool direct() const { return direct_; }
  bool bounces() const { return bounces_; }
  uint64_t offset() const { return offset_; }
  uint64_t length() const { return local_.length; }

  // Given the call's result, moves what it left through the cache and empties the bounce buffer.
  // Returns less than `length()` only where the file ends.
  uint64_t conclude(int64_t result);
  void release() {
    bounce_.reset();
    staging_.reset();
  }

 private:
  bool cut_for_gpu();
  bool must_bounce() const {
    return params_->local->has_short_runs() || params_->local->on_device();
  }
  uint64_t redo_without_gpu();
  void cut_cached();
  void cut_direct();
  uint64_t list_runs();
  uint64_t aligned_prefix(uint64_t unit);
  void keep_runs(uint64_t nbytes);
  void drop_runs(uint64_t nbytes);
  void copy_bounce(uint64_t nbytes);

  const Params* params_ = nullptr;
  uint64_t offset_ = 0;
  Extent local_{0, 0};
  bool direct_ = false;
  bool bounces_ = false;
  // A bounced direct read takes whole units, so it starts this much early and may end late.
  uint64_t lead_ = 0;
  Bounces::Buffer bounce_;
  std::unique_ptr<Staging> staging_;  // In place of `bounce_`, for a large chunk on a device.
  std::optional<Device> gpu_;         // If libcufile is to move it.
  GpuDirect::Request request_{};
  bool requested_ = false;
  std::vector<iovec> runs_;
};

}  // namespace ferry

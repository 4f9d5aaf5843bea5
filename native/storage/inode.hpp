#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "base/status.hpp"
#include "base/unique_fd.hpp"
#include "storage/gpu_direct.hpp"

namespace ferry {

// An error of the operating system, which keeps its number.
Status file_status(int number);

// One file, with a descriptor that goes through the page cache and one that bypasses it.
class Inode {
 public:
  // What direct I/O demands of offsets and lengths, and of addresses.
  struct Alignment {
    uint64_t offset = 4096;
    uint64_t memory = 4096;
  };

  // Makes descriptors of its own, so the caller may close `fd`.
  explicit Inode(int fd);

  bool readable() const { return readable_; }
  bool writable() const { return writable_; }
  // The page cache is all there is to this file, as on tmpfs.
  bool in_memory() const { return in_memory_; }
  // The caller's descriptor has O_DIRECT.
  bool prefers_direct() const;
  uint64_t size() const;

  int cached() const { return cached_.get(); }
  // Valid once `open_direct` has succeeded.
  int direct() const { return direct_.get(); }
  const Alignment& alignment() const { return alignment_; }

  // Says whether direct I/O can be tried.
  bool open_direct();
  // Some file systems accept the flag and then refuse the I/O.
  void give_up_direct(std::string reason);
  std::optional<std::string> why_not_direct();
  GpuDirect& gpu_direct() { return gpu_direct_; }

  // Allocates the part of a range that lies past the end, if the file system can.
  void reserve(uint64_t offset, uint64_t length) const;
  void close();

 private:
  UniqueFd reopen(int fd, int extra_flags) const;
  void learn_alignment();

  int flags_ = 0;
  bool readable_ = false;
  bool writable_ = false;
  bool block_device_ = false;
  bool in_memory_ = false;
  UniqueFd cached_;

  std::mutex mutex_;
  bool tried_direct_ = false;
  UniqueFd direct_;
  Alignment alignment_;
  std::optional<std::string> refusal_;
  GpuDirect gpu_direct_;
};

// Another descriptor of the same open file. Throws if there is none to be had.
UniqueFd duplicate(int fd);

}  // namespace ferry

#include "storage/inode.hpp"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

namespace ferry {

// A chunk, and so a bounce buffer, holds at least one aligned unit.
constexpr uint64_t kMaxAlignment = 1 << 20;

Status file_status(int number) { return {Code::kFile, errno_text(number), number}; }

UniqueFd duplicate(int fd) {
  auto copy = UniqueFd::open([fd] { return fcntl(fd, F_DUPFD_CLOEXEC, 0); });
  if (!copy) throw Error(file_status(errno));
  return copy;
}

Inode::Inode(int fd) : flags_(fcntl(fd, F_GETFL)) {
  struct stat facts;
  if (flags_ < 0 || fstat(fd, &facts) != 0) throw Error(file_status(errno));
  block_device_ = S_ISBLK(facts.st_mode);
  if (!S_ISREG(facts.st_mode) && !block_device_) {
    throw Error(Code::kInvalid, "it is neither a regular file nor a block device");
  }
  if (flags_ & O_APPEND) {
    throw Error(Code::kInvalid, "it is open with O_APPEND, so writes would ignore their offsets");
  }
  readable_ = (flags_ & O_ACCMODE) != O_WRONLY;
  writable_ = (flags_ & O_ACCMODE) != O_RDONLY;
  struct statfs system;
  in_memory_ = !block_device_ && fstatfs(fd, &system) == 0 &&
               (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);

  if (flags_ & O_DIRECT) {
    direct_ = duplicate(fd);
    cached_ = reopen(fd, 0);
    if (!cached_) throw Error(file_status(errno));
  } else {
    cached_ = duplicate(fd);
  }
}

// O_DIRECT belongs to the open file, which duplicates share. Going through /proc reaches the same
// file even if it has been renamed or has no name.
UniqueFd Inode::reopen(int fd, int extra_flags) const {
  std::string link = "/proc/self/fd/" + std::to_string(fd);
  int opened = open(link.c_str(), (flags_ & (O_ACCMODE | O_SYNC)) | O_CLOEXEC | extra_flags);
  return UniqueFd::ForkLock().adopt(opened);
}

bool Inode::prefers_direct() const { return (flags_ & O_DIRECT) != 0 && !in_memory_; }

uint64_t Inode::size() const {
  uint64_t nbytes = 0;
  if (block_device_) {
    if (ioctl(cached(), BLKGETSIZE64, &nbytes) != 0) throw Error(file_status(errno));
    return nbytes;
  }
  struct stat facts;
  if (fstat(cached(), &facts) != 0) throw Error(file_status(errno));
  return facts.st_size;
}

bool Inode::open_direct() {
  std::lock_guard lock(mutex_);
  if (!std::exchange(tried_direct_, true)) {
    if (!direct_) direct_ = reopen(cached(), O_DIRECT);
    if (direct_) {
      learn_alignment();
    } else if (errno == EINVAL) {
      refusal_ = "the file system refuses O_DIRECT";
    } else {
      refusal_ = "reopening the file with O_DIRECT through /proc failed: " + errno_text();
    }
  }
  return !refusal_;
}

void Inode::learn_alignment() {
#ifdef STATX_DIOALIGN
  struct statx facts;
  if (statx(direct(), "", AT_EMPTY_PATH, STATX_DIOALIGN, &facts) != 0) return;
  if (!(facts.stx_mask & STATX_DIOALIGN)) return;
  Alignment stated{facts.stx_dio_offset_align, facts.stx_dio_mem_align};
  if (std::has_single_bit(stated.offset) && std::has_single_bit(stated.memory) &&
      std::max(stated.offset, stated.memory) <= kMaxAlignment) {
    alignment_ = stated;
  } else {
    refusal_ = "the file system does no direct I/O on this file";
  }
#endif
}

void Inode::give_up_direct(std::string reason) {
  std::lock_guard lock(mutex_);
  if (!refusal_) refusal_ = std::move(reason);
}

std::optional<std::string> Inode::why_not_direct() {
  open_direct();
  std::lock_guard lock(mutex_);
  return refusal_;
}

void Inode::reserve(uint64_t offset, uint64_t length) const {
  uint64_t start = std::max(offset, size()), end = offset + length;
  // If fallocate fails, the write that follows gives the reason.
  if (start < end && !block_device_) std::ignore = fallocate(cached(), 0, start, end - start);
}

void Inode::close() {
  gpu_direct_.close();
  cached_.reset();
  direct_.reset();
}

}  // namespace ferry

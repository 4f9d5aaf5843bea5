#include "storage/residency.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/clock.hpp"
#include "memory/mapping.hpp"

namespace ferry {
namespace {

constexpr uint64_t kSamples = 16;

// The samples are evenly spread, and vary by call, since probing by reading caches the page.
std::vector<uint64_t> sample_offsets(std::span<const Extent> ranges, uint64_t nbytes) {
  uint64_t step = std::max<uint64_t>(nbytes / kSamples, 1);
  uint64_t next = now().time_since_epoch().count() * 0x9E3779B97F4A7C15 % step;
  std::vector<uint64_t> offsets;
  for (const Extent& range : ranges) {
    for (; next < range.length; next += step) offsets.push_back(range.offset + next);
    next -= range.length;
  }
  return offsets;
}

// Unlike cachestat, mincore sees through overlayfs, which is where containers keep their files.
std::optional<size_t> count_by_mapping(int fd, uint64_t size, std::span<const uint64_t> offsets) {
  uint64_t page = getpagesize(), past_end = round_up(size, kHugePage) + kHugePage;
  void* mapped = mmap(nullptr, past_end + page, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
  if (mapped == MAP_FAILED) return std::nullopt;
  auto resident = [&](uint64_t offset) {
    unsigned char state = 1;
    mincore(static_cast<std::byte*>(mapped) + std::min(offset, past_end) / page * page, 1, &state);
    return (state & 1) != 0;
  };
  // To a user who may not write the file, the kernel says that every page is resident.
  std::optional<size_t> count;
  if (!resident(past_end)) count = std::ranges::count_if(offsets, resident);
  munmap(mapped, past_end + page);
  return count;
}

long blocks_read_by_this_thread() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_inblock;
}

// A probe that misses starts a read, which a fast disk can finish in time for the probe to succeed.
std::optional<size_t> count_by_reading(int fd, std::span<const uint64_t> offsets) {
  size_t count = 0;
  for (uint64_t offset : offsets) {
    char byte;
    iovec into{&byte, 1};
    long blocks = blocks_read_by_this_thread();
    ssize_t got = preadv2(fd, &into, 1, offset, RWF_NOWAIT);
    if (got < 0 && errno != EAGAIN) return std::nullopt;
    count += got > 0 && blocks_read_by_this_thread() == blocks;
  }
  return count;
}

}  // namespace

std::optional<bool> mostly_cached(const Inode& inode, std::span<const Extent> ranges,
                                  uint64_t nbytes) {
  if (inode.in_memory()) return true;
  std::vector<uint64_t> offsets = sample_offsets(ranges, nbytes);
  std::optional<size_t> count = count_by_mapping(inode.cached(), inode.size(), offsets);
  if (!count) count = count_by_reading(inode.cached(), offsets);
  if (!count) return std::nullopt;
  return 2 * *count > offsets.size();
}

}  // namespace ferry

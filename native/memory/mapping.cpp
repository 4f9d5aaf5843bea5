#include "memory/mapping.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <climits>
#include <string_view>

#include "base/status.hpp"

namespace ferry {

Mapping Mapping::anonymous(uint64_t nbytes) {
  nbytes = round_up(nbytes, getpagesize());
  uint64_t slack = nbytes >= kHugePage ? kHugePage : 0;
  void* area = mmap(nullptr, nbytes + slack, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (area == MAP_FAILED) throw_errno("mmap");
  uint64_t head = slack ? -reinterpret_cast<uintptr_t>(area) % kHugePage : 0;
  Mapping mapping;
  mapping.data_ = static_cast<std::byte*>(area) + head;
  mapping.nbytes_ = nbytes;
  if (head > 0) munmap(area, head);
  if (slack > head) munmap(mapping.data_ + nbytes, slack - head);
  return mapping;
}

Mapping Mapping::of(const UniqueFd& memfd, uint64_t nbytes, Access access) {
  struct stat facts;
  int seals = fcntl(memfd.get(), F_GET_SEALS);
  if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(memfd.get(), &facts) != 0 ||
      static_cast<uint64_t>(facts.st_size) < nbytes) {
    throw Error(Code::kUnavailable, "the peer's shared memory is not a sealed file of its size");
  }
  Mapping mapping = anonymous(nbytes);
  int protection = access == kReadWrite ? PROT_READ | PROT_WRITE : PROT_READ;
  if (mmap(mapping.data_, nbytes, protection, MAP_SHARED | MAP_FIXED, memfd.get(), 0) ==
      MAP_FAILED) {
    throw_errno("mmap");
  }
  madvise(mapping.data_, nbytes, MADV_DONTFORK);
  return mapping;
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, nbytes_);
}

UniqueFd make_memfd(const char* name, uint64_t nbytes) {
  auto memfd = UniqueFd::open([&] { return memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!memfd) throw_errno("memfd_create");
  if (ftruncate(memfd.get(), nbytes) != 0) throw_errno("ftruncate");
  if (fcntl(memfd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) throw_errno("F_ADD_SEALS");
  return memfd;
}

void seal_writes(const UniqueFd& memfd) {
  // Kernels before 5.1 lack this seal. It only stops mistakes, as the peer is trusted.
  fcntl(memfd.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE);
}

bool may_be_mapped_file(uintptr_t low, uintptr_t high) {
  // The kernel's procmap_query, which older headers lack.
  struct Query {
    uint64_t size, flags, address, start, end, permissions, page_size, offset, inode;
    uint32_t device_major, device_minor, name_size, build_id_size;
    char *name, *build_id;
  };
  // The file stays open, because opening it takes ten times as long as a query.
  struct Maps {
    UniqueFd file = UniqueFd::open([] { return open("/proc/self/maps", O_RDONLY | O_CLOEXEC); });
  };
  const UniqueFd& maps = per_process<Maps>().file;
  while (low < high) {
    char name[PATH_MAX];
    Query query{.size = sizeof query, .address = low, .name_size = sizeof name, .name = name};
    if (ioctl(maps.get(), _IOWR('f', 17, Query), &query) != 0) return true;
    std::string_view path(name, query.name_size);
    bool device = path.starts_with("/dev/") && !path.starts_with("/dev/shm/");
    if (query.inode != 0 && !device) return true;
    low = query.end;
  }
  return false;
}

bool can_be_written(uintptr_t low, uintptr_t high) {
  constexpr int kMadvPopulateWrite = 23;  // Older headers lack it.
  static const bool can_tell = madvise(nullptr, 0, kMadvPopulateWrite) == 0;
  low -= low % getpagesize();
  return !can_tell || madvise(reinterpret_cast<void*>(low), high - low, kMadvPopulateWrite) == 0;
}

void require_fits_in_memory(uint64_t nbytes) {
  struct sysinfo machine;
  if (sysinfo(&machine) == 0 && nbytes / machine.mem_unit > machine.totalram + machine.totalswap) {
    throw Error(Code::kNoMemory, "cannot allocate " + std::to_string(nbytes) +
                                     " bytes: the machine has less memory");
  }
}

}  // namespace ferry

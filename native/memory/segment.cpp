#include "memory/segment.hpp"

#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <map>
#include <vector>

#include "base/status.hpp"
#include "memory/allocate.hpp"

namespace ferry {
namespace {

constexpr int kMadvCollapse = 25;  // Linux 6.1; older headers lack it.
constexpr uint64_t kTrailer = sizeof(uint64_t);

struct Directory {
  std::mutex mutex;
  std::map<uintptr_t, std::weak_ptr<Segment>> by_address;
  std::atomic<uint64_t> last_id{0};
};

std::atomic_ref<uint64_t> in_use(const Mapping& mapping, uint64_t nbytes) {
  return std::atomic_ref(*reinterpret_cast<uint64_t*>(mapping.data() + nbytes));
}

}  // namespace

Segment::Segment(uint64_t nbytes)
    : id_(++per_process<Directory>().last_id),
      nbytes_(round_up(nbytes, kTrailer)),
      prepared_(nbytes_ / kHugePage),
      memfd_(make_memfd("tensorferry", nbytes_ + kTrailer)),
      mapping_(Mapping::of(memfd_, nbytes_ + kTrailer, Mapping::kReadWrite)) {
  // The user's arrays live here, and a child may read them.
  madvise(data(), mapping_.nbytes(), MADV_DOFORK);
  madvise(data(), mapping_.nbytes(), MADV_HUGEPAGE);
  in_use(mapping_, nbytes_) = id_;
}

Segment::~Segment() {
  if (generation_.inherited()) return;
  in_use(mapping_, nbytes_) = 0;
  Directory& directory = per_process<Directory>();
  std::lock_guard lock(directory.mutex);
  directory.by_address.erase(reinterpret_cast<uintptr_t>(data()));
}

std::shared_ptr<Segment> Segment::create(uint64_t nbytes) {
  auto segment = std::make_shared<Segment>(nbytes);
  Directory& directory = per_process<Directory>();
  std::lock_guard lock(directory.mutex);
  directory.by_address[reinterpret_cast<uintptr_t>(segment->data())] = segment;
  return segment;
}

std::shared_ptr<Segment> Segment::holding(uintptr_t low, uintptr_t high) {
  std::shared_ptr<Segment> segment;  // Outlives the lock, which its destructor takes.
  Directory& directory = per_process<Directory>();
  std::lock_guard lock(directory.mutex);
  auto found = directory.by_address.upper_bound(low);
  if (found == directory.by_address.begin()) return nullptr;
  segment = (--found)->second.lock();
  return segment && low <= high && high - found->first <= segment->nbytes() ? segment : nullptr;
}

void Segment::prepare(Extent range) {
  uint64_t end =
      std::min(round_up(range.offset + range.length, kHugePage) / kHugePage, prepared_.size());
  for (uint64_t page = range.offset / kHugePage; page < end; ++page) {
    if (prepared_[page].exchange(true)) continue;
    // Most systems ignore MADV_HUGEPAGE on a memfd. Collapsing works, but not on a range with no
    // page, so one is read.
    std::byte* start = data() + page * kHugePage;
    *reinterpret_cast<volatile char*>(std::max(start, data() + range.offset));
    madvise(start, kHugePage, kMadvCollapse);
  }
}

void Segment::discard(Extent range) {
  madvise(data() + range.offset, range.length, MADV_REMOVE);
  std::fill_n(prepared_.begin() + range.offset / kHugePage, range.length / kHugePage, false);
}

std::shared_ptr<std::byte> allocate_segment(uint64_t nbytes) {
  require_fits_in_memory(nbytes);
  std::shared_ptr<Segment> segment = Segment::create(nbytes);
  segment->prepare({0, nbytes});
  return {segment, segment->data()};
}

void Imports::add(const UniqueFd& memfd) {
  struct stat facts;
  if (fstat(memfd.get(), &facts) != 0 || facts.st_size <= 0 || facts.st_size % kTrailer != 0)
    return;
  uint64_t nbytes = facts.st_size - kTrailer;
  auto import = std::make_shared<const Import>(
      Import{Mapping::of(memfd, nbytes + kTrailer, Mapping::kReadOnly), nbytes});
  madvise(import->mapping.data(), import->mapping.nbytes(), MADV_HUGEPAGE);
  std::lock_guard lock(mutex_);
  if (uint64_t id = in_use(import->mapping, nbytes)) by_id_.try_emplace(id, import);
}

std::shared_ptr<const Imports::Import> Imports::find(uint64_t id) {
  std::lock_guard lock(mutex_);
  auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

void Imports::sweep() {
  std::vector<std::shared_ptr<const Import>> freed;  // Unmapped after the lock is released.
  std::lock_guard lock(mutex_);
  std::erase_if(by_id_, [&](const auto& entry) {
    if (in_use(entry.second->mapping, entry.second->nbytes) != 0) return false;
    freed.push_back(entry.second);
    return true;
  });
}

void Imports::clear() {
  decltype(by_id_) all;
  std::lock_guard lock(mutex_);
  all.swap(by_id_);
}

}  // namespace ferry

#include "rma/region_table.hpp"

#include <linux/futex.h>
#include <pthread.h>

#include <atomic>

namespace ferry {

struct RegionTable::Contents {
  // A robust mutex: the kernel marks it when its holder dies, before the pid can be reused.
  alignas(64) pthread_mutex_t alive;
  alignas(64) std::atomic<uint64_t> region_ids[kSlots];
};

namespace {

uint32_t futex_word(const pthread_mutex_t& mutex) {
#ifdef __GLIBC__
  return __atomic_load_n(&mutex.__data.__lock, __ATOMIC_ACQUIRE);
#else
  return __atomic_load_n(&mutex.__u.__i[1], __ATOMIC_ACQUIRE);  // musl
#endif
}

}  // namespace

RegionTable::RegionTable()
    : memfd_(make_memfd("tensorferry-table", sizeof(Contents))),
      mapping_(Mapping::of(memfd_, sizeof(Contents), Mapping::kReadWrite)) {
  seal_writes(memfd_);
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&contents().alive, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

RegionTable::RegionTable(const UniqueFd& memfd)
    : mapping_(Mapping::of(memfd, sizeof(Contents), Mapping::kReadOnly)) {}

RegionTable::Contents& RegionTable::contents() const {
  return *reinterpret_cast<Contents*>(mapping_.data());
}

void RegionTable::claim() { pthread_mutex_lock(&contents().alive); }

void RegionTable::abandon() { pthread_mutex_unlock(&contents().alive); }

void RegionTable::set(uint32_t slot, uint64_t region_id) {
  contents().region_ids[slot].store(region_id);
}

Status RegionTable::check(uint32_t slot, uint64_t region_id) const {
  std::atomic_thread_fence(std::memory_order_acquire);
  bool open = contents().region_ids[slot % kSlots].load(std::memory_order_acquire) == region_id;
  uint32_t word = futex_word(contents().alive);
  if (word & FUTEX_OWNER_DIED) return {Code::kOwnerGone, "the owner has exited"};
  if ((word & FUTEX_TID_MASK) == 0) return engine_gone();
  return open ? Status{} : region_closed();
}

Status region_closed() {
  return {Code::kStale,
          "the ticket is stale: its region is closed (for a torch tensor, also by a resize or a "
          "move to shared memory)"};
}

Status engine_gone() { return {Code::kOwnerGone, "the owner has closed its engine"}; }

}  // namespace ferry

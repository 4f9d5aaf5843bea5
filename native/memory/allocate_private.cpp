#include <sys/mman.h>

#include <algorithm>
#include <list>
#include <mutex>

#include "memory/allocate.hpp"
#include "memory/mapping.hpp"

namespace ferry {
namespace {

constexpr uint64_t kPoolBytes = 512 * MiB;

class Pool {
 public:
  Mapping take(uint64_t nbytes) {
    std::lock_guard lock(mutex_);
    auto found = std::ranges::find(idle_, nbytes, &Mapping::nbytes);
    if (found == idle_.end()) return {};
    Mapping block = std::move(*found);
    idle_.erase(found);
    idle_bytes_ -= nbytes;
    return block;
  }

  void keep(Mapping block) {
    if (block.nbytes() > kPoolBytes) return;
    std::lock_guard lock(mutex_);
    idle_bytes_ += block.nbytes();
    idle_.push_front(std::move(block));
    shrink_to(kPoolBytes);
  }

  void trim() {
    std::lock_guard lock(mutex_);
    shrink_to(0);
  }

 private:
  void shrink_to(uint64_t nbytes) {
    for (; idle_bytes_ > nbytes; idle_.pop_back()) idle_bytes_ -= idle_.back().nbytes();
  }

  std::mutex mutex_;
  std::list<Mapping> idle_;  // Most recently freed first.
  uint64_t idle_bytes_ = 0;
};

struct PooledBlock {
  Mapping block;
  ~PooledBlock() { per_process<Pool>().keep(std::move(block)); }
};

}  // namespace

std::shared_ptr<std::byte> allocate_private(uint64_t nbytes) {
  require_fits_in_memory(nbytes);
  nbytes = round_up(std::max<uint64_t>(nbytes, 1), 64 * KiB);
  Mapping block = per_process<Pool>().take(nbytes);
  if (block.data() == nullptr) {
    block = Mapping::anonymous(nbytes);
    madvise(block.data(), block.nbytes(), MADV_HUGEPAGE);
  }
  auto pooled = std::make_shared<PooledBlock>();
  pooled->block = std::move(block);
  return {pooled, pooled->block.data()};
}

void trim_private_pool() { per_process<Pool>().trim(); }

}  // namespace ferry

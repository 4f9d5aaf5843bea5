#include "memory/fork_watch.hpp"

#include <fcntl.h>
#include <sys/mman.h>

namespace ferry {

void ForkWatch::renew() {
  if (!memfd_) memfd_ = make_memfd("tensorferry-forks", 1);
  page_ = Mapping::of(memfd_, 1, Mapping::kReadWrite);
  madvise(page_.data(), page_.nbytes(), MADV_DOFORK);
}

bool ForkWatch::children_are_gone() {
  if (blind_) return false;
  page_ = {};
  bool gone = fcntl(memfd_.get(), F_ADD_SEALS, F_SEAL_WRITE) == 0;
  if (gone) memfd_.reset();
  blind_ = !attempt([this] { renew(); }).ok();
  return gone;
}

}  // namespace ferry

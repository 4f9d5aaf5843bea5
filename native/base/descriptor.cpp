#include "base/descriptor.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <new>
#include <vector>

namespace ferry {
namespace {

std::atomic<uint32_t> forks{0};
std::atomic<uint64_t> children{0};

struct Registry {
  std::recursive_mutex mutex;
  std::vector<bool> owned;
};

Registry& registry();

void close_all_in_child() {
  Registry& all = registry();
  for (size_t fd = 0; fd < all.owned.size(); ++fd) {
    if (all.owned[fd]) ::close(static_cast<int>(fd));
  }
  all.owned.clear();
  forks.fetch_add(1, std::memory_order_relaxed);
  // A recursive mutex knows its holder by thread id, which fork has changed.
  new (&all.mutex) std::recursive_mutex();
}

Registry& registry() {
  static Registry* const all = [] {
    pthread_atfork(
        [] {
          registry().mutex.lock();
          ++children;
        },
        [] { registry().mutex.unlock(); }, close_all_in_child);
    return new Registry();
  }();
  return *all;
}

}  // namespace

Birthplace::Birthplace() : forks_(forks.load(std::memory_order_relaxed)) { registry(); }

bool Birthplace::inherited() const { return forks_ != forks.load(std::memory_order_relaxed); }

uint64_t children_forked() { return children; }

Descriptor::Nursery::Nursery() : lock_(registry().mutex) {}

Descriptor Descriptor::Nursery::adopt(int fd) {
  Descriptor result;
  result.fd_ = fd;
  if (fd >= 0) {
    std::vector<bool>& owned = registry().owned;
    if (owned.size() <= static_cast<size_t>(fd)) owned.resize(fd + 1);
    owned[fd] = true;
  }
  return result;
}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  reset();
  fd_ = std::exchange(other.fd_, -1);
  birthplace_ = other.birthplace_;
  return *this;
}

void Descriptor::reset() {
  int fd = std::exchange(fd_, -1);
  if (fd < 0 || birthplace_.inherited()) return;
  int saved = errno;
  std::lock_guard lock(registry().mutex);
  if (static_cast<size_t>(fd) < registry().owned.size()) registry().owned[fd] = false;
  ::close(fd);
  errno = saved;
}

Pipe::Pipe() {
  int ends[2];
  Descriptor::Nursery nursery;
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) return;
  reader = nursery.adopt(ends[0]);
  writer = nursery.adopt(ends[1]);
}

}  // namespace ferry

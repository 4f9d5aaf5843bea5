#include "base/unique_fd.hpp"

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

ForkGeneration::ForkGeneration() : forks_(forks.load(std::memory_order_relaxed)) { registry(); }

bool ForkGeneration::inherited() const { return forks_ != forks.load(std::memory_order_relaxed); }

uint64_t children_forked() { return children; }

UniqueFd::ForkLock::ForkLock() : lock_(registry().mutex) {}

UniqueFd UniqueFd::ForkLock::adopt(int fd) {
  UniqueFd result;
  result.fd_ = fd;
  if (fd >= 0) {
    std::vector<bool>& owned = registry().owned;
    if (owned.size() <= static_cast<size_t>(fd)) owned.resize(fd + 1);
    owned[fd] = true;
  }
  return result;
}

UniqueFd& UniqueFd::operator=(UniqueFd&& other) noexcept {
  reset();
  fd_ = std::exchange(other.fd_, -1);
  generation_ = other.generation_;
  return *this;
}

int UniqueFd::release() {
  int fd = std::exchange(fd_, -1);
  if (fd < 0 || generation_.inherited()) return -1;
  std::lock_guard lock(registry().mutex);
  if (static_cast<size_t>(fd) < registry().owned.size()) registry().owned[fd] = false;
  return fd;
}

void UniqueFd::reset() {
  if (fd_ < 0) return;
  int saved = errno;
  ForkLock no_fork;
  if (int fd = release(); fd >= 0) ::close(fd);
  errno = saved;
}

Pipe::Pipe() {
  int ends[2];
  UniqueFd::ForkLock fork_lock;
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) return;
  reader = fork_lock.adopt(ends[0]);
  writer = fork_lock.adopt(ends[1]);
}

}  // namespace ferry

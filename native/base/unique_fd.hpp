#pragma once

#include <cstdint>
#include <mutex>
#include <utility>

namespace ferry {

// Remembers the process in which it was made. A forked child has none of our threads and may have
// inherited any lock in its held state, so it must neither use nor destroy what it inherited.
class ForkGeneration {
 public:
  ForkGeneration();
  bool inherited() const;

 private:
  uint32_t forks_;
};

// How often this process has forked. Under a `UniqueFd::ForkLock` it does not change.
uint64_t children_forked();

// An owned file descriptor that is closed in forked children, so that a child can neither hold a
// port nor hide its parent's death from peers.
class UniqueFd {
 public:
  // Keeps forks out between the call that makes descriptors and their adoption.
  class ForkLock {
   public:
    ForkLock();
    // Accepts -1, and leaves errno alone.
    UniqueFd adopt(int fd);

   private:
    std::unique_lock<std::recursive_mutex> lock_;
  };

  // `call` must not block.
  template <class Call>
  static UniqueFd open(Call&& call) {
    ForkLock fork_lock;
    return fork_lock.adopt(call());
  }

  UniqueFd() = default;
  UniqueFd(UniqueFd&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), generation_(other.generation_) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept;
  ~UniqueFd() { reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  void reset();
  // Leaves closing to a library, which must do it under the same `ForkLock`.
  int release();

 private:
  int fd_ = -1;
  ForkGeneration generation_;
};

// Non-blocking. Both ends are empty, with errno set, if none could be made.
struct Pipe {
  Pipe();

  UniqueFd reader, writer;
};

// The one `T` of this process. A forked child gets a new one; none is ever destroyed.
template <class T>
T& per_process() {
  struct Instance {
    ForkGeneration generation;
    T value;
  };
  static Instance* instance = nullptr;
  UniqueFd::ForkLock no_fork;
  if (instance == nullptr || instance->generation.inherited()) instance = new Instance();
  return instance->value;
}

}  // namespace ferry

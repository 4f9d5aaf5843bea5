#pragma once

#include <cstdint>
#include <mutex>
#include <utility>

namespace ferry {

// Remembers the process in which it was made. A forked child has none of our threads and may have
// inherited any lock in its held state, so it must neither use nor destroy what it inherited.
class Birthplace {
 public:
  Birthplace();
  bool inherited() const;

 private:
  uint32_t forks_;
};

// How often this process has forked. Under a `Descriptor::Nursery` it does not change.
uint64_t children_forked();

// An owned file descriptor that is closed in forked children, so that a child can neither hold a
// port nor hide its parent's death from peers.
class Descriptor {
 public:
  // Keeps forks out between the call that makes descriptors and their adoption.
  class Nursery {
   public:
    Nursery();
    // Accepts -1, and leaves errno alone.
    Descriptor adopt(int fd);

   private:
    std::unique_lock<std::recursive_mutex> lock_;
  };

  // `call` must not block.
  template <class Call>
  static Descriptor open(Call&& call) {
    Nursery nursery;
    return nursery.adopt(call());
  }

  Descriptor() = default;
  Descriptor(Descriptor&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), birthplace_(other.birthplace_) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor() { reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  void reset();

 private:
  int fd_ = -1;
  Birthplace birthplace_;
};

// Non-blocking. Both ends are empty, with errno set, if none could be made.
struct Pipe {
  Pipe();

  Descriptor reader, writer;
};

// The one `T` of this process. A forked child gets a new one; none is ever destroyed.
template <class T>
T& per_process() {
  struct Instance {
    Birthplace birthplace;
    T value;
  };
  static Instance* instance = nullptr;
  Descriptor::Nursery no_fork;
  if (instance == nullptr || instance->birthplace.inherited()) instance = new Instance();
  return instance->value;
}

}  // namespace ferry

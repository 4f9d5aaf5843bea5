#pragma once

#include <memory>
#include <span>

#include "storage/chunk.hpp"

struct io_uring;

namespace ferry {

// An io_uring, for one thread at a time. The only code that knows whether liburing is there.
class Ring {
 public:
  struct Completion {
    void* tag;
    int64_t result;  // A count, or a negated errno.
  };

  // Throws with the reason if this build, kernel or container has no io_uring.
  explicit Ring(unsigned capacity);
  ~Ring();

  // These take effect at the next `submit`. No more than the capacity may be unfinished.
  void add(const Chunk& chunk, void* tag);
  void add_wait_for_input(int fd, void* tag);

  // Returns once there is a completion to take, or at times sooner.
  void submit_and_wait();
  bool take(Completion& completion);

 private:
  std::shared_ptr<io_uring> ring_;
  UniqueFd descriptor_;
};

}  // namespace ferry

#include "storage/ring.hpp"

#ifdef FERRY_HAS_LIBURING

#include <liburing.h>
#include <poll.h>

#include <thread>

namespace ferry {
namespace {

int set_up(io_uring* ring, unsigned capacity) {
#ifdef IORING_SETUP_COOP_TASKRUN
  // Spares the thread an interrupt for each completion. Linux has it since 5.19.
  int result = io_uring_queue_init(capacity, ring, IORING_SETUP_COOP_TASKRUN);
  if (result != -EINVAL) return result;
#endif
  return io_uring_queue_init(capacity, ring, 0);
}

[[noreturn]] void throw_refusal(const char* call, int number) {
  bool forbidden = number == EPERM || number == ENOSYS;
  throw Error(Code::kUnavailable,
              std::string(call) + ": " + errno_text(number) +
                  (forbidden ? " (the kernel or the container's seccomp profile forbids it)" : ""));
}

}  // namespace

Ring::Ring(unsigned capacity) {
  auto ring = std::make_unique<io_uring>();
  UniqueFd::ForkLock fork_lock;
  if (int result = set_up(ring.get(), capacity); result < 0)
    throw_refusal("io_uring_setup", -result);
  descriptor_ = fork_lock.adopt(ring->ring_fd);
  ring_.reset(ring.release(), [](io_uring* ended) {
    ended->ring_fd = -1;  // The descriptor closes itself.
    io_uring_queue_exit(ended);
    delete ended;
  });
  io_uring_ring_dontfork(ring_.get());

  // A filter may allow the one system call and forbid the other.
  io_uring_prep_nop(io_uring_get_sqe(ring_.get()));
  if (int result = io_uring_submit(ring_.get()); result < 0)
    throw_refusal("io_uring_enter", -result);
  for (Completion nothing; !take(nothing);) submit_and_wait();
}

Ring::~Ring() = default;

void Ring::add(const Chunk& chunk, void* tag) {
  io_uring_sqe* entry = io_uring_get_sqe(ring_.get());
  (chunk.writes() ? io_uring_prep_writev : io_uring_prep_readv)(
      entry, chunk.fd(), chunk.runs().data(), chunk.runs().size(), chunk.start());
  io_uring_sqe_set_data(entry, tag);
}

void Ring::add_wait_for_input(int fd, void* tag) {
  io_uring_sqe* entry = io_uring_get_sqe(ring_.get());
  io_uring_prep_poll_add(entry, fd, POLLIN);
  io_uring_sqe_set_data(entry, tag);
}

void Ring::submit_and_wait() {
  int result = io_uring_submit_and_wait(ring_.get(), 1);
  // The kernel is short of memory. What it did not take stays queued for the next call.
  if (result < 0 && result != -EINTR) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

bool Ring::take(Completion& completion) {
  io_uring_cqe* entry = nullptr;
  if (io_uring_peek_cqe(ring_.get(), &entry) != 0) return false;
  completion = {io_uring_cqe_get_data(entry), entry->res};
  io_uring_cqe_seen(ring_.get(), entry);
  return true;
}

}  // namespace ferry

#else

namespace ferry {

Ring::Ring(unsigned) {
  throw Error(Code::kUnavailable,
              "tensorferry was built without liburing: install liburing-dev or liburing-devel, "
              "and build it again");
}

// No ring can exist to call these on.
Ring::~Ring() = default;
void Ring::add(const Chunk&, void*) {}
void Ring::add_wait_for_input(int, void*) {}
void Ring::submit_and_wait() {}
bool Ring::take(Completion&) { return false; }

}  // namespace ferry

#endif

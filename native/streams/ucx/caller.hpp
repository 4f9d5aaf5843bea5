#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "streams/ucx/library.hpp"

namespace ferry::ucx {

// On whose behalf a thread is inside UCX, for the code that UCX calls back. Use it as
// `caller->function(...)`, from one thread at a time.
class Caller {
 public:
  class Call {
   public:
    explicit Call(Caller* caller) : outer_(std::exchange(current_, caller)) {}
    Call(const Call&) = delete;
    ~Call() { current_ = outer_; }
    const Library* operator->() const { return &library(); }

   private:
    Caller* outer_;
  };

  Call operator->() { return Call(this); }
  // Null in UCX's own thread, and for UCX's other users in this process.
  static Caller* current() { return current_; }

  // Has the errors that UCX would print on stdout go into our exceptions. What UCX logs outside a
  // `Call` passes on untouched.
  static void capture_log(void* libucp);
  // Throws kUnavailable for a failure, or kPeerLost if the peer is known to be gone.
  void check(const char* call, Result result);

  // Random names for the two ends of a connection.
  uint64_t id = 0;
  uint64_t peer_id = 0;
  // UCX warns of whatever is unfinished at a forced close, which is no news.
  bool closing = false;
  std::string first_error;
  int first_errno = 0;

 private:
  static inline thread_local Caller* current_ = nullptr;
};

}  // namespace ferry::ucx

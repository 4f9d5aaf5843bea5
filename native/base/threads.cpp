#include "base/threads.hpp"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <algorithm>

#include "base/status.hpp"

namespace ferry {

unsigned core_count() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1u, std::thread::hardware_concurrency());
}

std::thread start_thread(const char* name, std::function<void()> body) {
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  std::thread thread;
  Status started = attempt([&] { thread = std::thread(std::move(body)); });
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (!started.ok()) throw Error(started.code, "cannot start a thread: " + started.cause);
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace ferry

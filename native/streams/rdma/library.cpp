#include "streams/rdma/library.hpp"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/unique_fd.hpp"

namespace ferry::verbs {

const Library& library() {
  static const VendorLibrary::Identity identity{
      "libibverbs.so.1", "install rdma-core 35 or later (libibverbs1 and ibverbs-providers)"};
  static const Library* const loaded = [] {
    UniqueFd::ForkLock no_fork;
    return new Library(identity);
  }();
  return *loaded;
}

void fail(const char* call, int number) {
  std::string cause = std::string(call) + " failed: " + errno_text(number);
  if (number == ENOMEM && locked_memory_limit() != UINT64_MAX) cause += " (raise `ulimit -l`)";
  throw Error(Code::kUnavailable, cause);
}

uint64_t locked_memory_limit() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  __user_cap_data_struct rights[2]{};
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 ||
      (syscall(SYS_capget, &header, rights) == 0 && rights[0].effective >> CAP_IPC_LOCK & 1))
    return UINT64_MAX;
  return limit.rlim_cur;
}

}  // namespace ferry::verbs

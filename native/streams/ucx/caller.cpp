#include "streams/ucx/caller.hpp"

#include <dlfcn.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "base/status.hpp"

namespace ferry::ucx {
namespace {

constexpr int kErrorLevel = 1;
enum Verdict { kHandled, kPassOn };

bool log_is_wanted;

Verdict on_log(const char*, unsigned, const char*, int level, const void*, const char* format,
               va_list arguments) {
  Caller* caller = Caller::current();
  if (caller == nullptr || (level != kErrorLevel && !caller->closing)) return kPassOn;
  if (caller->first_error.empty()) {
    caller->first_errno = errno;
    char text[512];
    std::vsnprintf(text, sizeof text, format, arguments);
    attempt([&] { caller->first_error = text; });
  }
  return log_is_wanted ? kPassOn : kHandled;
}

}  // namespace

void Caller::capture_log(void* libucp) {
  log_is_wanted = std::getenv("UCX_LOG_LEVEL") != nullptr;
  using Push = void (*)(decltype(&on_log));
  if (auto push = reinterpret_cast<Push>(dlsym(libucp, "ucs_log_push_handler"))) push(on_log);
}

void Caller::check(const char* call, Result result) {
  std::string detail = std::exchange(first_error, {});
  if (result >= kOk) return;
  // A peer's shared memory ends with its connection. These errors of shmat and shm_open say so.
  bool absent = first_errno == EINVAL || first_errno == EIDRM || first_errno == ENOENT;
  if (result == kNoSharedSegment && absent && peer_id != 0)
    throw Error(Code::kPeerLost, "the peer has closed the connection");
  std::string text = std::string("UCX's ") + call + " failed: " + library().status_string(result);
  if (!detail.empty()) text += ": " + detail;
  throw Error(Code::kUnavailable, text + " (see UCX_TLS and UCX_NET_DEVICES)");
}

}  // namespace ferry::ucx

#pragma once

#include <cerrno>
#include <cstdint>
#include <exception>
#include <string>
#include <system_error>
#include <utility>

namespace ferry {

// The numbers travel on the wire: add to the end only.
enum class Code : uint16_t {
  kOk,
  kPeerLost,
  kOwnerGone,  // Lost for good, so its tickets are stale too.
  kTimeout,
  kCancelled,
  kStale,
  kDenied,
  kOutOfRange,
  kUnavailable,
  kInvalid,
  kClosed,
  kNoMemory,
  kPathRefused,  // The kernel refused this transport; another may work.
  kLinkDown,     // Nothing was started, because the connection had already ended.
  kPeerClosed,   // The peer has closed its channel in good order.
  kFile,         // A system call on a file failed.
};
inline constexpr size_t kCodeCount = static_cast<size_t>(Code::kFile) + 1;

struct Status {
  Code code = Code::kOk;
  std::string cause;
  int number = 0;  // The errno, for kFile.

  bool ok() const { return code == Code::kOk; }
};

class Error : public std::exception {
 public:
  explicit Error(Status status) : status_(std::move(status)) {}
  Error(Code code, std::string cause) : status_{code, std::move(cause)} {}

  const Status& status() const { return status_; }
  Code code() const { return status_.code; }
  const char* what() const noexcept override { return status_.cause.c_str(); }

 private:
  Status status_;
};

inline void require(const Status& status) {
  if (!status.ok()) throw Error(status);
}

inline std::string errno_text(int number = errno) {
  std::string text = std::generic_category().message(number);
  return number == EMFILE ? text + " (raise `ulimit -n`)" : text;
}

[[noreturn]] inline void throw_errno(const char* call) {
  int number = errno;
  throw Error(number == ENOMEM ? Code::kNoMemory : Code::kUnavailable,
              std::string(call) + ": " + errno_text(number));
}

// For native threads, where an escaping exception would end the process.
template <class Work>
Status attempt(Work&& work) {
  try {
    work();
    return {};
  } catch (const Error& error) {
    return error.status();
  } catch (const std::bad_alloc&) {
    return {Code::kNoMemory, "out of memory"};
  } catch (const std::exception& error) {
    return {Code::kUnavailable, error.what()};
  }
}

}  // namespace ferry

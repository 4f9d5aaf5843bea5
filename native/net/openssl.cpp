#include "net/openssl.hpp"

#include <atomic>

#include "base/unique_fd.hpp"

namespace ferry {

static constexpr VendorLibrary::Identity kLibssl{
    "libssl.so.3", "install OpenSSL 3, which is the package libssl3 or openssl-libs"};

OpenSsl::OpenSsl() : library_(kLibssl) {
  // OpenSSL's clean-up at exit would free what a thread that is still running uses.
  require(OPENSSL_init_ssl(kOPENSSL_INIT_NO_ATEXIT, nullptr), "start");
}

const OpenSsl& OpenSsl::get() {
  static std::atomic<const OpenSsl*> loaded{nullptr};
  if (loaded) return *loaded;
  UniqueFd::ForkLock no_fork;
  if (!loaded) loaded = new OpenSsl();
  return *loaded;
}

std::string OpenSsl::take_error() const {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return reason ? reason : "it gave no cause";
}

void OpenSsl::require(bool succeeded, const char* what) const {
  if (!succeeded)
    throw Error(Code::kUnavailable, std::string("OpenSSL could not ") + what + ": " + take_error());
}

}  // namespace ferry

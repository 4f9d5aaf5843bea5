#include "device/vendor_library.hpp"

#include <dlfcn.h>
#include <link.h>

namespace ferry {

bool VendorLibrary::is_loaded(const Identity& identity) {
  return dlopen(identity.file, RTLD_LAZY | RTLD_NOLOAD) != nullptr;
}

VendorLibrary::VendorLibrary(const Identity& identity)
    : identity_(identity), handle_(dlopen(identity.file, RTLD_LAZY)) {
  if (handle_ != nullptr) return;
  throw Error(Code::kUnavailable, std::string("dlopen could not load ") + identity.file + " (" +
                                      dlerror() + "); " + identity.how_to_get);
}

void* VendorLibrary::find(const char* symbol) const { return dlsym(handle_, symbol); }

void VendorLibrary::fail(const char* call, const std::string& cause, const char* remedy,
                         Code code) const {
  throw Error(code,
              std::string(identity_.file) + "'s " + call + " failed: " + cause + "; " + remedy);
}

uint64_t libraries_loaded() {
  uint64_t count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* out) {
        *static_cast<uint64_t*>(out) = info->dlpi_adds;
        return 1;
      },
      &count);
  return count + 1;
}

}  // namespace ferry

#include "storage/gpu_direct.hpp"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/unique_fd.hpp"
#include "device/driver.hpp"
#include "device/vendor_library.hpp"
#include "storage/cufile_abi.hpp"

namespace ferry {
namespace {

constexpr VendorLibrary::Identity kIdentity{"libcufile.so.0",
                                            "install NVIDIA's nvidia-gds package"};
constexpr const char* kRemedy = "run NVIDIA's `gdscheck -p`";

// With Linux's P2PDMA, libcufile needs no module of NVIDIA's. It uses that only if it is told to.
bool p2pdma_is_configured() {
  if (const char* chosen = std::getenv("CUFILE_USE_PCIP2PDMA")) return !strcasecmp(chosen, "true");
  const char* path = std::getenv("CUFILE_ENV_PATH_JSON");
  std::ifstream settings(path != nullptr ? path : "/etc/cufile.json");
  // The file is JSON with comments, which the stock one uses to show its options.
  for (std::string line; std::getline(settings, line);) {
    std::erase_if(line, [](unsigned char letter) { return std::isspace(letter); });
    if (line.find("\"use_pci_p2pdma\":true") < line.find("//")) return true;
  }
  return false;
}

class Cufile {
  const VendorLibrary library_{kIdentity};

 public:
  Cufile() {
    call(VendorCall<cufile::Result()>(library_, "cuFileDriverOpen"));
    VendorCall<cufile::Result(cufile::Properties*)> describe(library_, "cuFileDriverGetProperties");
    cufile::Properties properties{};
    call(describe, &properties);
    if (properties.supported_storage == 0) fail(describe.name(), "no storage here supports it");
  }

  // If libcufile is unavailable, every call throws the same error.
  static const Cufile& instance() {
    struct Once {
      std::once_flag flag;
      std::optional<Cufile> library;
      Status status;
    };
    Once& once = per_process<Once>();
    std::call_once(once.flag, [&] { once.status = attempt([&] { once.library.emplace(); }); });
    if (!once.status.ok()) throw Error(once.status);
    return *once.library;
  }

  [[noreturn]] void fail(const char* name, const std::string& cause) const {
    library_.fail(name, cause, kRemedy);
  }

  template <class Call, class... Arguments>
  void call(const Call& function, Arguments... arguments) const {
    int error = function(arguments...).error;
    if (error != 0) fail(function.name(), "error " + std::to_string(error));
  }

  using Move = VendorCall<ssize_t(void*, void*, size_t, off_t, off_t)>;
  const Move read{library_, "cuFileRead"};
  const Move write{library_, "cuFileWrite"};
  const VendorCall<cufile::Result(void**, cufile::Description*)> add{library_,
                                                                     "cuFileHandleRegister"};
  const VendorCall<void(void*)> remove{library_, "cuFileHandleDeregister"};
};

}  // namespace

bool GpuDirect::open(int fd, Device device) {
  std::call_once(opening_, [&] {
    Status status = attempt([&] {
      if (access("/proc/driver/nvidia-fs/version", F_OK) != 0 && !p2pdma_is_configured()) {
        throw Error(Code::kUnavailable,
                    "the kernel module nvidia-fs is not loaded, and libcufile is not set to "
                    "use_pci_p2pdma");
      }
      OnDevice selected(device);
      const Cufile& library = Cufile::instance();
      cufile::Description description{.fd = fd};
      void* handle = nullptr;
      library.call(library.add, &handle, &description);
      handle_ = handle;
      usable_ = true;
    });
    if (!status.ok()) give_up(status.cause);
  });
  return usable_;
}

std::optional<std::string> GpuDirect::why_not() {
  std::lock_guard lock(mutex_);
  return refusal_;
}

bool GpuDirect::move(bool writes, Device device, void* memory, uint64_t nbytes, uint64_t offset) {
  ssize_t moved = 0;
  Status status = attempt([&] {
    OnDevice selected(device);
    const Cufile& library = Cufile::instance();
    const Cufile::Move& call = writes ? library.write : library.read;
    moved = call(handle_, memory, nbytes, offset, 0);
    if (moved >= 0) return;
    library.fail(call.name(), moved == -1 ? errno_text() : "error " + std::to_string(-moved));
  });
  if (!status.ok()) give_up(status.cause);
  return moved == static_cast<ssize_t>(nbytes);
}

void GpuDirect::give_up(std::string reason) {
  std::lock_guard lock(mutex_);
  usable_ = false;
  refusal_ = std::move(reason);
}

void GpuDirect::close() {
  if (handle_ != nullptr)
    attempt([this] { Cufile::instance().remove(std::exchange(handle_, nullptr)); });
}

}  // namespace ferry

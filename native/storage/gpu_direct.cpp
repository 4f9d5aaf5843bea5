#include "storage/gpu_direct.hpp"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <fstream>

#include "base/log.hpp"
#include "device/driver.hpp"
#include "storage/cufile.hpp"

namespace ferry {
namespace {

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

// Registered memory takes the disk's DMA itself, and other memory passes through libcufile's own
// buffers. The registration can fail, such as when the GPU's BAR is too small for it.
bool register_with_cufile(RegisteredMemory::Range& range) {
  Cufile& library = Cufile::instance();
  return range.add_to_library(
      [&] {
        Status status =
            attempt([&] { library.call(library.add_buffer, range.base, range.nbytes, 0); });
        if (!status.ok())
          log(Level::kInfo, "libcufile will bounce a buffer's I/O: " + status.cause);
        require(status);
      },
      [&library, base = range.base, device = range.device] {
        OnDevice selected(device);
        library.remove_buffer(base);
      });
}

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
      library.call(library.add_file, &handle, &description);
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

void GpuDirect::move(bool writes, Device device, std::span<Request* const> requests) {
  Status status = attempt([&] {
    OnDevice selected(device);
    Cufile& library = Cufile::instance();
    std::deque<Gate::Pin> pins;
    std::vector<cufile::BatchRequest> calls;
    bool all_registered = true;
    for (Request* request : requests) {
      RegisteredMemory::Range* range = request->registered.get();
      bool registered = pins.emplace_back(range) && register_with_cufile(*range);
      all_registered &= registered;
      // libcufile knows a registered buffer only by its first address.
      std::byte* base = registered ? range->base : request->memory;
      calls.push_back({.base = base,
                       .file_offset = static_cast<int64_t>(request->offset),
                       .base_offset = request->memory - base,
                       .nbytes = request->nbytes,
                       .file = handle_,
                       .opcode = writes ? cufile::kWrite : cufile::kRead,
                       .cookie = request});
    }
    if (calls.size() > 1 && all_registered && takes_batches_) try_batch(device, calls);
    const Cufile::Move& move = writes ? library.write : library.read;
    for (const cufile::BatchRequest& call : calls) {
      Request& request = *static_cast<Request*>(call.cookie);
      if (request.moved) continue;
      ssize_t moved = move(handle_, call.base, call.nbytes, call.file_offset, call.base_offset);
      if (moved < 0)
        library.fail(move.name(), moved == -1 ? errno_text() : "error " + std::to_string(-moved));
      request.moved = static_cast<size_t>(moved) == call.nbytes;
    }
  });
  if (!status.ok()) give_up(status.cause);
}

// Some file systems take single calls and no batches.
void GpuDirect::try_batch(Device device, std::span<cufile::BatchRequest> calls) {
  Status status = attempt([&] {
    bool complete = true;
    for (const cufile::BatchEvent& event : Cufile::instance().run_batch(device, calls)) {
      Request& request = *static_cast<Request*>(event.cookie);
      request.moved = event.status == cufile::kComplete && event.result == request.nbytes;
      complete &= event.status == cufile::kComplete;
    }
    if (!complete) throw Error(Code::kUnavailable, "a request of a batch failed");
  });
  if (!status.ok() && takes_batches_.exchange(false))
    log(Level::kInfo, "a file goes without libcufile's batches: " + status.cause);
}

void GpuDirect::give_up(std::string reason) {
  std::lock_guard lock(mutex_);
  usable_ = false;
  refusal_ = std::move(reason);
}

void GpuDirect::close() {
  if (handle_ != nullptr)
    attempt([this] { Cufile::instance().remove_file(std::exchange(handle_, nullptr)); });
}

}  // namespace ferry

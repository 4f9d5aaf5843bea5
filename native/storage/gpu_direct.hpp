#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "device/registered_memory.hpp"
#include "storage/cufile_abi.hpp"

namespace ferry {

// One file as NVIDIA's libcufile knows it, for I/O straight between a disk and a GPU. Without the
// kernel's half of GPUDirect Storage that library hangs or only stages, so it is never loaded then.
class GpuDirect {
 public:
  // Offsets and lengths need this alignment, or libcufile reads, changes and writes whole pages.
  static constexpr uint64_t kAlignment = 4 * KiB;

  struct Request {
    std::byte* memory;
    uint64_t nbytes;
    uint64_t offset;
    std::shared_ptr<RegisteredMemory::Range> registered;  // Null if the memory is not.
    bool moved = false;                                   // All of it.
  };

  // Says whether GPUDirect can be tried. `fd` has O_DIRECT, and stays open until `close`.
  bool open(int fd, Device device);
  bool usable() const { return usable_; }
  // Empty while GPUDirect works, and before it has been tried.
  std::optional<std::string> why_not();

  // Requests for registered memory go as a batch. After an error, GPUDirect is no longer used.
  void move(bool writes, Device device, std::span<Request* const> requests);
  void close();

 private:
  void try_batch(Device device, std::span<cufile::BatchRequest> calls);
  void give_up(std::string reason);

  std::once_flag opening_;
  void* handle_ = nullptr;
  std::atomic<bool> usable_{false};
  std::atomic<bool> takes_batches_{true};
  std::mutex mutex_;
  std::optional<std::string> refusal_;
};

}  // namespace ferry

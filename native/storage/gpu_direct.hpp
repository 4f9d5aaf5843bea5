#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "memory/layout.hpp"

namespace ferry {

// One file as NVIDIA's libcufile knows it, for I/O straight between a disk and a GPU. Without the
// kernel's half of GPUDirect Storage that library hangs or only stages, so it is never loaded then.
class GpuDirect {
 public:
  // Offsets and lengths need this alignment, or libcufile reads, changes and writes whole pages.
  static constexpr uint64_t kAlignment = 4 * KiB;

  // Says whether GPUDirect can be tried. `fd` has O_DIRECT, and stays open until `close`.
  bool open(int fd, Device device);
  bool usable() const { return usable_; }
  // Empty while GPUDirect works, and before it has been tried.
  std::optional<std::string> why_not();

  // Says whether all the bytes were moved. After an error, GPUDirect is no longer used.
  bool move(bool writes, Device device, void* memory, uint64_t nbytes, uint64_t offset);
  void close();

 private:
  void give_up(std::string reason);

  std::once_flag opening_;
  void* handle_ = nullptr;
  std::atomic<bool> usable_{false};
  std::mutex mutex_;
  std::optional<std::string> refusal_;
};

}  // namespace ferry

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
  // Of offsets and lengths. For others the library reads, changes and writes whole pages.
  static constexpr uint64_t kAlignment = 4 * KiB;

  // Says whether it can be tried. `fd` has O_DIRECT, and stays open until `close`.
  bool open(int fd, Device device);
  bool usable() const { return usable_; }
  // Nothing while it works, and before it has been tried.
  std::optional<std::string> why_not();

  // Says whether all of it was moved. After an error it is no longer usable.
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

#pragma once

// Runs the source of our kernels on the host, one thread after another.

#include "../accelerator.hpp"
#include "device/kernels.hpp"

namespace {

// A GPU ends a kernel that strays, so this ends the process.
class KernelMemory {
 public:
  explicit KernelMemory(int device) : device_(device) {}
  ~KernelMemory() {
    machine.counts["bytes to device"] += loads_.host_bytes;
    machine.counts["bytes to host"] += stores_.host_bytes;
  }

  template <class T>
  T load(uint64_t address) {
    return *reinterpret_cast<T*>(find(loads_, address, sizeof(T)));
  }

  template <class T>
  void store(uint64_t address, T value) {
    *reinterpret_cast<T*>(find(stores_, address, sizeof(T))) = value;
  }

 private:
  // The memory that was last used, which the next access most likely uses too.
  struct Window {
    uint64_t low = 0, high = 0;
    char* bytes = nullptr;
    bool on_host = false;
    long host_bytes = 0;
  };

  char* find(Window& window, uint64_t address, size_t nbytes) {
    if (address % nbytes != 0) fail("a kernel used a misaligned address");
    if (address < window.low || address + nbytes > window.high) {
      auto found = allocation_at(address, nbytes);
      window.on_host = !found && is_pinned(reinterpret_cast<void*>(address), nbytes);
      if (window.on_host) {
        auto [start, length] = *std::prev(machine.pinned.upper_bound(address));
        std::tie(window.low, window.high) = std::pair(start, start + length);
        window.bytes = reinterpret_cast<char*>(start);
      } else if (found && found->device == device_) {
        auto [start, length] = found->block_at(address);
        std::tie(window.low, window.high) = std::pair(start, start + length);
        window.bytes = found->bytes + (start - found->address);
      } else {
        fail("a kernel used an address that its device cannot reach");
      }
    }
    window.host_bytes += window.on_host * nbytes;
    return window.bytes + (address - window.low);
  }

  const int device_;
  Window loads_, stores_;
};

struct Grid {
  int device;
  unsigned rows;
  unsigned threads_per_row;
};

template <class Entry>
void run_kernel(const void* table, Grid grid) {
  if (!is_pinned(table, grid.rows * sizeof(Entry))) fail("a kernel's table is not pinned");
  KernelMemory memory(grid.device);
  for (unsigned row = 0; row < grid.rows; ++row) {
    for (unsigned thread = 0; thread < grid.threads_per_row; ++thread)
      work_on(static_cast<const Entry*>(table)[row], memory, thread, grid.threads_per_row);
  }
}

using Kernel = void(const void* table, Grid grid);

Kernel* kernel_named(const std::string& name) {
  if (name == "ferry_copy_runs") return run_kernel<ferry::kernels::Run>;
  if (name == "ferry_copy_strided") return run_kernel<ferry::kernels::Strided>;
  if (name == "ferry_cast") return run_kernel<ferry::kernels::Converted>;
  if (name == "spin") return [](const void*, Grid) {};  // The benchmark's, which only takes time.
  return nullptr;
}

}  // namespace

#pragma once

#include "device/driver.hpp"
#include "device/kernel_tables.hpp"

namespace ferry {

// A kernel waits for room on a busy GPU, which a copy engine does not. So work that a connection
// waits for must avoid kernels.
enum class Kernels { kAvoid, kAllow };

// Device copies that run, in no order, behind the thread that adds them. They reach the driver in
// batches. It waits for them when it ends, so the memory on both sides must outlive it.
class DeviceCopies {
 public:
  // On one device, the driver's cost for each run outweighs the bytes of runs up to this long.
  static constexpr uint64_t kMaxKernelRunBytes = 64 * KiB;

  explicit DeviceCopies(Kernels kernels = Kernels::kAvoid) : kernels_(kernels) {}
  ~DeviceCopies();

  void add(Device device, const Driver::Copy& copy);
  // Whether `add_strided` and `add_cast` can be used on the device.
  bool can_launch_on(Device device);
  // Copies by a kernel. Each side is on that device, or in pinned memory of the driver's making.
  void add_strided(Device device, Cursor& to, Cursor& from, uint64_t nbytes);
  // Converts `count` elements by a kernel. Both sides are on that device.
  void add_cast(Device device, Cursor& to, Cursor& from, uint64_t count, const Cast& cast);

  // Starts all that has been added.
  void flush();
  // Returns when the copied bytes are visible to the host and to every stream.
  void finish();

  // A stream, and the pinned memory in which its kernels find their entries.
  struct Queue {
    Driver::Stream stream = nullptr;
    std::byte* table = nullptr;
  };

 private:
  void move_to(Device device);
  void give_back_queue();
  void flush_runs();
  template <class Entry>
  void add_entry(Driver::Kernel kernel, std::vector<Entry>& entries, const Entry& entry);
  template <class Entry>
  void flush_entries(Driver::Kernel kernel, std::vector<Entry>& entries);
  void wait();
  template <class Entry>
  void launch(Driver::Kernel kernel, std::span<const Entry> entries, uint32_t blocks_per_entry);

  const Kernels kernels_;
  Device device_;
  std::optional<OnDevice> driver_;
  Queue queue_;
  std::optional<bool> can_launch_;
  uint64_t table_used_ = 0;
  bool running_ = false;

  Driver::Path path_;  // Of all the `runs_`.
  std::vector<Driver::Run> runs_;
  std::vector<kernels::Strided> strided_;
  std::vector<kernels::Converted> casts_;
};

}  // namespace ferry

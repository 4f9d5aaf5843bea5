#pragma once

#include <array>
#include <functional>
#include <optional>

#include "base/unique_fd.hpp"
#include "device/kernels.hpp"
#include "memory/layout.hpp"

namespace ferry {

// One vendor's library, loaded on first use. A call that fails throws an error that names the
// library, the call and the remedy. A method marked "blocking" may wait for every kernel on the
// device, so it is called only through blocking_calls.hpp.
class Driver {
 public:
  using Stream = void*;
  using Event = void*;
  using Uuid = std::array<char, 16>;
  // Names a block to another process.
  using Handle = std::array<char, 72>;
  using Run = kernels::Run;

  // One allocation, as the driver made it.
  struct Block {
    uint64_t address;
    uint64_t nbytes;

    uint64_t end() const { return address + nbytes; }
    auto operator<=>(const Block&) const = default;
  };

  struct DmaBuf {
    UniqueFd fd;
    uint64_t offset;  // Of the first byte that was asked for.
  };

  enum class Way { kToDevice, kToHost, kWithin, kFromPeer };

  struct Path {
    Way way = Way::kWithin;
    bool pageable = false;  // The host side is not pinned.
    int peer = 0;           // For `kFromPeer`, the index of the source's device.

    bool touches_host() const { return way == Way::kToDevice || way == Way::kToHost; }
    bool operator==(const Path&) const = default;
  };

  // `count` runs of `length` bytes, at equal distances on each side.
  struct Copy {
    Path path;
    std::byte* to;
    const std::byte* from;
    uint64_t length;
    uint64_t count = 1;
    int64_t to_stride = 0;
    int64_t from_stride = 0;

    Run run(uint64_t index) const {
      return {reinterpret_cast<uintptr_t>(to) + index * to_stride,
              reinterpret_cast<uintptr_t>(from) + index * from_stride, length};
    }
    // Whether the strides are such as a 2D copy call takes.
    bool has_pitches() const {
      auto [low, high] = std::minmax(to_stride, from_stride);
      return low >= static_cast<int64_t>(length) && high <= INT32_MAX;
    }
  };

  enum class Kernel { kRuns, kStrided, kCast };
  static constexpr uint32_t kThreadsPerBlock = 256;

  struct Launch {
    Kernel kernel;
    const void* table;  // In pinned memory, which the kernel reads when it runs.
    uint32_t entries;
    uint32_t blocks_per_entry;
  };

  static Driver& of(Device::Kind kind);
  // Null unless something in this process has loaded the library, so that it can own no pointer.
  static Driver* if_loaded(Device::Kind kind);

  virtual ~Driver() = default;

  // `device_holding`, `is_pinned` and `current_device` never start the driver.
  virtual std::optional<int> device_holding(uint64_t address) = 0;
  virtual bool is_pinned(uint64_t low, uint64_t high) = 0;
  virtual std::optional<int> current_device() = 0;

  virtual int device_count() = 0;
  // All zeros if the vendor has no UUIDs.
  virtual Uuid uuid(int index) = 0;
  virtual bool has_kernels() const { return false; }
  // If true, an exporter may end its export only after every importer has closed it, and closing
  // is quick. If false, an import may outlast its export, and closing it is blocking.
  virtual bool importers_close_first() const = 0;

  // The methods below act on the device that `OnDevice` has selected.

  // The block that holds `low`. A driver that cannot tell gives the pages up to `high`.
  virtual std::optional<Block> block_holding(uint64_t low, uint64_t high) = 0;
  virtual std::byte* allocate(uint64_t nbytes) = 0;
  virtual void free(std::byte* memory) = 0;  // Blocking.
  // This memory is never freed.
  virtual std::byte* allocate_pinned(uint64_t nbytes) = 0;
  virtual void pin(std::byte* memory, uint64_t nbytes) = 0;
  virtual void unpin(std::byte* memory) = 0;  // Blocking.
  // Whether `kFromPeer` can take its bytes from that other device.
  virtual bool connect_to(int index) = 0;

  // The new stream runs beside the user's streams, and is never destroyed.
  virtual Stream make_stream() = 0;
  virtual void start_runs(Path path, std::span<const Run> runs, Stream stream) = 0;
  virtual bool takes_as_matrix(const Copy& copy) = 0;
  virtual void start_matrix(const Copy& copy, Stream stream) = 0;
  virtual void wait_for(Stream stream) = 0;

  // Only a driver that `has_kernels` has these five. They also take a stream of the user's.
  virtual void load_kernels();  // Blocking.
  virtual void launch(const Launch& launch, Stream stream);
  // The stream goes on when `function` returns. The function must not call the driver.
  virtual void call_in_order(void (*function)(void*), void* argument, Stream stream);
  virtual bool is_capturing(Stream stream);
  // Unlike a handle, an id is not used again once its stream is destroyed.
  virtual uint64_t id_of(Stream stream);

  // Marks the work queued so far on a stream of the user's.
  virtual Event record(uint64_t stream) = 0;
  virtual bool has_happened(Event event) = 0;
  virtual void forget(Event event) = 0;

  virtual Handle export_block(const Block& block) = 0;
  virtual void end_export(const Handle&) {}
  virtual uint64_t import_block(const Handle& handle, uint64_t nbytes) = 0;
  virtual void end_import(const Handle& handle, uint64_t address) = 0;

  // A chunk is a block of virtual memory management, which is shared through a file descriptor.
  // This returns an id that no other chunk of this process ever has, or nothing if the block is no
  // chunk that can be shared.
  virtual std::optional<Handle> identify_chunk(const Block&) { return std::nullopt; }
  virtual UniqueFd export_chunk(const Block& chunk);
  // Maps a peer's adjacent chunks side by side, and returns the address of the first.
  virtual uint64_t import_chunks(std::span<const Block> chunks,
                                 const std::function<UniqueFd(size_t)>& descriptor_of);
  virtual void end_import_of_chunks(std::span<const Block> chunks, uint64_t address);  // Blocking.

  // A dma-buf through which a NIC reaches the addresses from `low` to `high`, as
  // `ibv_reg_dmabuf_mr` takes it. Nothing if the driver, the device or this memory allows none.
  virtual std::optional<DmaBuf> export_dmabuf(uint64_t /*low*/, uint64_t /*high*/) { return {}; }
  // Makes the writes that a NIC has completed visible to work that the device starts afterwards.
  // It waits for no kernel, and does nothing on a device that orders such writes itself.
  virtual void flush_rdma_writes() {}
  // Such as "0000:3b:00.0". Empty if the driver cannot tell.
  virtual std::string pci_address() { return {}; }

 protected:
  friend class OnDevice;

  // Returns what `deselect` needs to leave the thread as it was.
  virtual void* select(int index) = 0;
  virtual void deselect(void* before) = 0;
};

// Selects a device on the calling thread for as long as it lives. Throws if there is no such one.
class OnDevice {
 public:
  explicit OnDevice(Device device);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() { driver_.deselect(before_); }

  Driver* operator->() const { return &driver_; }

 private:
  Driver& driver_;
  void* before_;
};

// Such as "cuda:0".
std::string name_of(Device device);
// The device whose memory this is, or the host.
Device device_holding(uint64_t address);
// Whether a span of this process's host memory is all pinned for that kind of device.
bool is_pinned(const Span& span, Device::Kind kind);
// The blocks under a range of addresses, in order. Throws kOutOfRange where the device has none.
std::vector<Driver::Block> blocks_under(Device device, uint64_t low, uint64_t high);

}  // namespace ferry

#pragma once

#include <array>
#include <optional>

#include "memory/layout.hpp"

namespace ferry {

// One vendor's library, loaded on first use. A call that fails throws an error that names the
// library, the call and the remedy.
class Driver {
 public:
  using Stream = void*;
  using Event = void*;
  using Uuid = std::array<char, 16>;
  // Lets another process open a block.
  using Handle = std::array<char, 72>;

  // One allocation, as the driver made it.
  struct Block {
    uint64_t address;
    uint64_t nbytes;
  };

  enum class Way { kToDevice, kToHost, kAcross };

  // `count` runs of `length` bytes, at equal distances on each side.
  struct Copy {
    Way way;
    std::byte* to;
    const std::byte* from;
    uint64_t length;
    uint64_t count = 1;
    int64_t to_stride = 0;
    int64_t from_stride = 0;
    bool pinned = true;  // Whether the host side is pinned.

    // Whether a 2D copy call can do this copy. Between devices, those refuse arbitrary strides.
    bool is_matrix() const {
      auto [low, high] = std::minmax(to_stride, from_stride);
      return count > 1 && way != Way::kAcross && low >= static_cast<int64_t>(length) &&
             high <= INT32_MAX;
    }
  };

  static Driver& of(Device::Kind kind);
  // Null unless something in this process has loaded the library, so that it can own no pointer.
  static Driver* if_loaded(Device::Kind kind);

  virtual ~Driver() = default;

  // `device_holding` and `current_device` never start the driver.
  virtual std::optional<int> device_holding(uint64_t address) = 0;
  virtual std::optional<int> current_device() = 0;

  virtual int device_count() = 0;
  // All zeros if the vendor has no UUIDs.
  virtual Uuid uuid(int index) = 0;
  // Whether a block may stay open here after its owner has stopped exporting it.
  virtual bool imports_may_linger() const = 0;

  // The methods below act on the device that `OnDevice` has selected.
  virtual std::optional<Block> block_holding(uint64_t address) = 0;
  virtual std::byte* allocate(uint64_t nbytes) = 0;
  virtual void free(std::byte* memory) = 0;
  // Pinned memory is never freed.
  virtual std::byte* allocate_pinned(uint64_t nbytes) = 0;
  // Whether `kAcross` can take its bytes from that other device.
  virtual bool connect_to(int index) = 0;

  // The new stream runs beside the user's streams, and is never destroyed.
  virtual Stream make_stream() = 0;
  virtual void start(const Copy& copy, Stream stream) = 0;
  virtual void wait_for(Stream stream) = 0;

  // Marks the work queued so far on a stream of the user's.
  virtual Event record(uint64_t stream) = 0;
  virtual bool has_happened(Event event) = 0;
  virtual void forget(Event event) = 0;

  virtual Handle export_block(const Block& block) = 0;
  virtual void end_export(const Block& block) = 0;
  virtual uint64_t import_block(const Handle& handle, uint64_t nbytes) = 0;
  virtual void end_import(const Handle& handle, uint64_t address) = 0;

 protected:
  friend class OnDevice;

  // Returns what `deselect` needs to leave the thread as it was.
  virtual void* select(int index) = 0;
  virtual void deselect(void* before) = 0;

  // For drivers that copy one run at a time.
  template <class Start>
  static void for_each_run(const Copy& copy, Start&& start) {
    for (int64_t i = 0; i < static_cast<int64_t>(copy.count); ++i) {
      start(copy.to + i * copy.to_stride, copy.from + i * copy.from_stride);
    }
  }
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
// The blocks under a range of addresses, in order. Throws kOutOfRange where the device has none.
std::vector<Driver::Block> blocks_under(Device device, uint64_t low, uint64_t high);

}  // namespace ferry

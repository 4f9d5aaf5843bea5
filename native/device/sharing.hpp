#pragma once

// Device memory between the processes of one host and user.

#include <map>
#include <memory>

#include "base/gate.hpp"
#include "base/secrets.hpp"
#include "device/driver.hpp"

namespace ferry {

// One allocation as its owner describes it.
struct SharedBlock {
  Driver::Block block;
  Device device;
  Driver::Uuid uuid;
  Driver::Handle handle;
};

// The device spans of a layout, offered to local peers. A peer in this same process cannot open our
// handles, so it uses the addresses themselves, under a pin on this gate.
class DeviceExport final : public Gate, public std::enable_shared_from_this<DeviceExport> {
 public:
  static std::shared_ptr<DeviceExport> of(const Layout& layout);

  // For `DeviceImport`. The first call asks the driver for the handles.
  std::string description();
  // Must be called before the memory can be freed. No other process can delay it.
  void withdraw();

 private:
  struct Range {
    Device device;
    uint64_t low;
    uint64_t high;
  };

  void find_blocks();
  void settle() override;

  const Token token_ = random_token();
  std::vector<Range> ranges_;

  std::mutex mutex_;
  bool described_ = false;
  std::vector<SharedBlock> blocks_;
  size_t exported_ = 0;  // The first so many of `blocks_`.
  std::string why_not_;
};

// A peer's export, opened here. Touch its memory only under a pin on `gate()`.
class DeviceImport final : private Gate {
 public:
  // A block that is open in this process, for all who hold it.
  struct Opened;

  // Opens the memory on `near` if that is of its kind. Throws kPathRefused with the cause.
  DeviceImport(std::string_view description, Device near);

  Gate* gate() { return direct_ ? static_cast<Gate*>(direct_.get()) : this; }
  // Moves a span from the owner's addresses and devices to ours.
  Span translate(Span span) const;
  // Holding these saves the next import of the same memory its time.
  std::vector<std::shared_ptr<const Opened>> blocks_that_may_linger() const;
  // Lets go of the memory, once the copies in flight are over.
  void release() { close(); }

 private:
  struct Entry {
    uint64_t nbytes;
    Device device;
    std::shared_ptr<const Opened> opened;
    uint64_t address;
  };

  void settle() override;

  std::shared_ptr<DeviceExport> direct_;
  std::map<uint64_t, Entry> blocks_;  // By the owner's address.
};

// Keeps a peer's blocks open for a second or so after their last use, since opening one takes far
// longer than most copies, and the peer does not say when it frees one.
class RecentImports {
 public:
  std::unique_ptr<DeviceImport> open(std::string_view description, Device near);
  // Called about twice a second.
  void age() { older_ = std::exchange(recent_, {}); }
  void clear() { recent_.clear(), older_.clear(); }

 private:
  std::map<uint64_t, std::shared_ptr<const DeviceImport::Opened>> recent_, older_;
};

}  // namespace ferry

// Device memory between the processes of one host and user, through the driver's IPC handles.

#include "base/codec.hpp"
#include "device/driver.hpp"
#include "net/transports.hpp"

namespace ferry {
namespace {

// One allocation as its owner describes it.
struct SharedBlock {
  Driver::Block block;
  Device device;
  Driver::Uuid uuid;
  Driver::Handle handle;
};

// The device spans of a layout, offered to local peers. A peer in this same process cannot open our
// handles, so it uses the addresses themselves, under a pin on this gate.
class DeviceExport final : public Export,
                           public Gate,
                           public std::enable_shared_from_this<DeviceExport> {
 public:
  explicit DeviceExport(const Layout& layout);

  // The first call asks the driver for the handles.
  std::string descriptor() override;
  void revoke() override;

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
  size_t exported_ = 0;  // How many of the leading `blocks_` have been exported.
  std::string why_not_;
};

class DeviceImport final : public Import {
 public:
  // A block that is open in this process, for all who hold it.
  struct Opened;

  DeviceImport(std::string_view description, Device near);

  Gate* gate() const override { return direct_.get(); }
  Span translate(Span span) const override;
  std::vector<std::shared_ptr<const void>> worth_keeping() const override;

 private:
  struct Entry {
    uint64_t nbytes;
    Device device;
    std::shared_ptr<const Opened> opened;
    uint64_t address;
  };

  std::shared_ptr<DeviceExport> direct_;
  std::map<uint64_t, Entry> blocks_;  // By the owner's address.
};

struct Exports {
  std::mutex mutex;
  std::map<Token, std::weak_ptr<DeviceExport>> by_token;
};

// A process may open a handle only once.
struct OpenBlocks {
  struct Block {
    Device device;
    uint64_t address;
    size_t users;
  };

  std::mutex mutex;
  std::map<Driver::Handle, Block> by_handle;
};

std::shared_ptr<DeviceExport> export_in_this_process(const Token& token) {
  Exports& exports = per_process<Exports>();
  std::lock_guard lock(exports.mutex);
  auto found = exports.by_token.find(token);
  return found == exports.by_token.end() ? nullptr : found->second.lock();
}

// Indices differ from process to process, and each device that we touch costs a context.
Device device_for(const SharedBlock& shared, Device near) {
  Device::Kind kind = shared.device.kind;
  if (near.kind == kind) return near;
  Driver& driver = Driver::of(kind);
  if (std::optional<int> current = driver.current_device()) return {kind, *current};
  for (int index = 0; index < driver.device_count(); ++index) {
    if (driver.uuid(index) == shared.uuid) return {kind, index};
  }
  return {kind, 0};
}

DeviceExport::DeviceExport(const Layout& layout) {
  for (size_t i = 0; i < layout.size(); ++i) {
    auto [low, high] = layout[i].reach();
    if (layout[i].on_device()) ranges_.push_back({layout[i].device, low, high});
  }
}

void DeviceExport::find_blocks() {
  std::ranges::sort(ranges_, {}, &Range::low);
  uint64_t covered = 0;
  for (const Range& range : ranges_) {
    if (range.high <= covered) continue;
    Driver::Uuid uuid = Driver::of(range.device.kind).uuid(range.device.index);
    for (const auto& block : blocks_under(range.device, std::max(range.low, covered), range.high)) {
      blocks_.push_back({block, range.device, uuid, {}});
      covered = block.address + block.nbytes;
    }
  }
}

std::string DeviceExport::descriptor() {
  Pin pin(this);
  std::lock_guard lock(mutex_);
  if (pin && !std::exchange(described_, true)) {
    why_not_ = attempt([this] {
                 find_blocks();
                 for (SharedBlock& shared : blocks_) {
                   shared.handle = OnDevice(shared.device)->export_block(shared.block);
                   ++exported_;
                 }
               }).cause;
  }
  std::string description;
  Encoder out(description);
  out.put(token_);
  out.put_list<char>(pin ? why_not_ : "it has been withdrawn");
  out.put_rest<SharedBlock>(blocks_);
  if (pin) {
    Exports& exports = per_process<Exports>();
    std::lock_guard listed(exports.mutex);
    exports.by_token[token_] = weak_from_this();
  }
  return description;
}

void DeviceExport::revoke() {
  close();
  wait();
}

void DeviceExport::settle() {
  for (size_t i = 0; i < exported_; ++i) {
    attempt([&] { OnDevice(blocks_[i].device)->end_export(blocks_[i].block); });
  }
  Exports& exports = per_process<Exports>();
  std::lock_guard lock(exports.mutex);
  exports.by_token.erase(token_);
}

struct DeviceImport::Opened {
  Opened(const SharedBlock& shared, Device near) : handle(shared.handle) {
    OpenBlocks& open = per_process<OpenBlocks>();
    std::lock_guard lock(open.mutex);
    if (!open.by_handle.contains(handle)) {
      Device on = device_for(shared, near);
      uint64_t opened = OnDevice(on)->import_block(handle, shared.block.nbytes);
      open.by_handle[handle] = {on, opened, 0};
    }
    OpenBlocks::Block& block = open.by_handle[handle];
    ++block.users;
    device = block.device;
    address = block.address;
  }

  ~Opened() {
    OpenBlocks& open = per_process<OpenBlocks>();
    std::lock_guard lock(open.mutex);
    if (--open.by_handle[handle].users > 0) return;
    open.by_handle.erase(handle);
    attempt([this] { OnDevice(device)->end_import(handle, address); });
  }

  Driver::Handle handle;
  Device device;
  uint64_t address;
};

DeviceImport::DeviceImport(std::string_view description, Device near) {
  Decoder in(description);
  direct_ = export_in_this_process(in.get<Token>());
  std::string why_not;
  std::vector<SharedBlock> listed;
  in.get_list(why_not);
  in.get_rest(listed);
  if (!direct_ && !why_not.empty()) {
    throw Error(Code::kPathRefused, "the device memory cannot be exported: " + printable(why_not));
  }
  Status status = attempt([&] {
    for (const SharedBlock& shared : listed) {
      Entry entry{shared.block.nbytes, shared.device, nullptr, shared.block.address};
      if (!direct_) {
        entry.opened = std::make_shared<const Opened>(shared, near);
        entry.device = entry.opened->device;
        entry.address = entry.opened->address;
      }
      blocks_[shared.block.address] = std::move(entry);
    }
  });
  if (!status.ok()) {
    throw Error(Code::kPathRefused, "the device memory cannot be opened here: " + status.cause);
  }
}

Span DeviceImport::translate(Span span) const {
  auto [low, high] = span.reach();
  auto after = blocks_.upper_bound(low);
  if (after != blocks_.begin()) {
    const auto& [theirs, entry] = *std::prev(after);
    // Blocks that are adjacent in their owner's process are not adjacent in ours.
    if (low <= high && (direct_ ? low : high - 1) - theirs < entry.nbytes) {
      uint64_t offset = reinterpret_cast<uintptr_t>(span.base) - theirs;
      span.base = reinterpret_cast<std::byte*>(entry.address + offset);
      span.device = entry.device;
      return span;
    }
  }
  throw Error(Code::kPathRefused, "a buffer does not lie within one device allocation");
}

std::vector<std::shared_ptr<const void>> DeviceImport::worth_keeping() const {
  std::vector<std::shared_ptr<const void>> found;
  for (const auto& [_, entry] : blocks_) {
    if (entry.opened && Driver::of(entry.device.kind).imports_may_linger()) {
      found.push_back(entry.opened);
    }
  }
  return found;
}

struct DeviceIpc final : CopyBackend {
  DeviceIpc()
      : CopyBackend({.name = "mapped", .bit = 0, .priority = 50}, nullptr, /*for_devices=*/true) {}

  std::shared_ptr<Export> export_memory(const Layout& layout) const override {
    return std::make_shared<DeviceExport>(layout);
  }

  std::shared_ptr<Import> import_memory(const PeerInfo&, Imports&, std::string_view descriptor,
                                        Device near) const override {
    return std::make_shared<DeviceImport>(descriptor, near);
  }
};

const bool added = add_transport(new DeviceIpc());

}  // namespace
}  // namespace ferry

// Device memory between the processes of one host and user: the importing side, and the back end.

#include <set>

#include "copy/device_ipc/device_export.hpp"
#include "copy/device_ipc/mappings.hpp"
#include "wire/listing.hpp"

namespace ferry {
namespace {

// The bounce buffers of one exporting process that are open here. They stay open for as long as
// anything imported from that process does, since opening one costs more than copying from it.
class OpenBounceBuffers {
 public:
  static std::shared_ptr<OpenBounceBuffers> of(const Token& process) {
    struct All {
      std::mutex mutex;
      std::map<Token, std::weak_ptr<OpenBounceBuffers>> by_process;
    };
    All& all = per_process<All>();
    std::lock_guard lock(all.mutex);
    std::erase_if(all.by_process, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<OpenBounceBuffers> found = all.by_process[process].lock();
    if (!found) all.by_process[process] = found = std::make_shared<OpenBounceBuffers>();
    return found;
  }

  void keep(std::shared_ptr<const DeviceMapping> mapping) {
    std::lock_guard lock(mutex_);
    mappings_.insert(std::move(mapping));
  }

  // The process has been seen to export a bounce buffer.
  std::atomic<bool> proven{false};

 private:
  std::mutex mutex_;
  std::set<std::shared_ptr<const DeviceMapping>> mappings_;
};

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

bool may_linger(Device device) { return !Driver::of(device.kind).importers_close_first(); }

std::shared_ptr<const DeviceMapping> open_handle(Device device, const Driver::Handle& handle,
                                                 uint64_t nbytes) {
  return share_mapping(std::string(bytes_of(handle)), [&]() -> DeviceMapping {
    uint64_t address = OnDevice(device)->import_block(handle, nbytes);
    return {device, address, [=] { OnDevice(device)->end_import(handle, address); }};
  });
}

class DeviceImport final : public Import, private DeviceBounce {
 public:
  DeviceImport(std::string_view description, Device near);

  Gate* gate() const override { return direct_.get(); }
  Span translate(Span span) const override;
  const DeviceBounce* bounce() const override { return this; }
  std::vector<std::shared_ptr<const void>> worth_keeping() const override;

 private:
  struct Entry {
    uint64_t nbytes;
    Device device;
    std::shared_ptr<const DeviceMapping> mapping;  // Null if the memory is bounced.
  };

  void open(std::span<const SharedBlock> listed, Device near);
  std::shared_ptr<const DeviceMapping> open_chunks(std::span<const SharedBlock> listed,
                                                   size_t first, size_t end, Device device);
  Batch fetch(std::span<const Span> spans) const override;

  Token token_, process_;
  std::shared_ptr<DeviceExport> direct_;
  // It is declared before the mappings so that it ends after them.
  std::optional<ExportConnection> connection_;
  std::map<uint64_t, Entry> entries_;  // By the owner's address.
  Device bounce_device_;
  std::shared_ptr<OpenBounceBuffers> bounce_buffers_;
};

DeviceImport::DeviceImport(std::string_view description, Device near) {
  Decoder in(description);
  token_ = in.get<Token>();
  process_ = in.get<Token>();
  std::string why_not;
  std::vector<SharedBlock> listed;
  in.get_list(why_not);
  in.get_rest(listed);
  direct_ = DeviceExport::in_this_process(token_);
  if (direct_) return;
  if (!why_not.empty())
    throw Error(Code::kPathRefused, "the device memory cannot be exported: " + printable(why_not));
  if (Status status = attempt([&] { open(listed, near); }); !status.ok())
    throw Error(Code::kPathRefused, "the device memory cannot be opened here: " + status.cause);
  // We ask, because the exporter describes its memory on a reactor, which may not allocate.
  if (!bounce_buffers_ || bounce_buffers_->proven) return;
  Status asked = attempt([&] { ExportConnection(token_).ask(bytes_of(ExportRequest::kBounce)); });
  if (!asked.ok())
    throw Error(Code::kPathRefused, "the device memory cannot be exported: " + asked.cause);
  bounce_buffers_->proven = true;
}

void DeviceImport::open(std::span<const SharedBlock> listed, Device near) {
  for (size_t first = 0, end; first < listed.size(); first = end) {
    const SharedBlock& shared = listed[first];
    for (end = first + 1; end < listed.size() && listed[end].sharing == SharedBlock::kNextChunk;)
      ++end;
    Entry entry{listed[end - 1].block.end() - shared.block.address, device_for(shared, near)};
    if (shared.sharing == SharedBlock::kBounced) {
      bounce_device_ = entry.device;
      bounce_buffers_ = OpenBounceBuffers::of(process_);
    } else if (shared.sharing == SharedBlock::kByHandle) {
      // The exporter keeps its handles open for as long as we are connected.
      if (!may_linger(entry.device) && !connection_) connection_.emplace(token_);
      entry.mapping = open_handle(entry.device, shared.handle, entry.nbytes);
    } else {
      entry.mapping = open_chunks(listed, first, end, entry.device);
    }
    entries_[shared.block.address] = std::move(entry);
  }
}

std::shared_ptr<const DeviceMapping> DeviceImport::open_chunks(std::span<const SharedBlock> listed,
                                                               size_t first, size_t end,
                                                               Device device) {
  std::string key(bytes_of(process_));
  std::vector<Driver::Block> chunks;
  for (const SharedBlock& shared : listed.subspan(first, end - first)) {
    if (!chunks.empty() && shared.block.address != chunks.back().end())
      throw_malformed("the chunks of a device export are not adjacent");
    chunks.push_back(shared.block);
    key += bytes_of(shared.handle);
  }
  return share_mapping(key, [&]() -> DeviceMapping {
    ExportConnection exporter(token_);
    uint64_t address = OnDevice(device)->import_chunks(chunks, [&](size_t index) {
      std::string request(bytes_of(ExportRequest::kChunk));
      Encoder(request).put<uint64_t>(first + index);
      return exporter.ask(request).descriptor;
    });
    return {device, address, [=] { OnDevice(device)->end_import_of_chunks(chunks, address); }};
  });
}

Span DeviceImport::translate(Span span) const {
  if (direct_) return span;
  auto [low, high] = span.reach();
  if (auto after = entries_.upper_bound(low); after != entries_.begin()) {
    const auto& [theirs, entry] = *std::prev(after);
    if (low < high && high - theirs <= entry.nbytes) {
      uint64_t offset = reinterpret_cast<uintptr_t>(span.base) - theirs;
      if (entry.mapping) span.base = reinterpret_cast<std::byte*>(entry.mapping->address + offset);
      span.device = entry.mapping ? entry.mapping->device : Device{entry.device.kind, kUnmapped};
      return span;
    }
  }
  throw Error(Code::kPathRefused, "a buffer lies outside the exported device memory");
}

DeviceBounce::Batch DeviceImport::fetch(std::span<const Span> spans) const {
  // The buffer is ours until the connection ends, which it must do after the mapping.
  struct Borrowed {
    ExportConnection connection;
    std::shared_ptr<const DeviceMapping> mapping;
  };
  std::string request(bytes_of(ExportRequest::kBounce));
  Encoder out(request);
  for (const Span& span : spans) encode_span(out, span);
  auto borrowed = std::make_shared<Borrowed>(ExportConnection(token_));
  ExportReply reply = borrowed->connection.ask(request);
  Status status = attempt([&] {
    auto handle = Decoder(reply.body).get<Driver::Handle>();
    borrowed->mapping = open_handle(bounce_device_, handle, DeviceStaging::kBytes);
  });
  if (!status.ok())
    throw Error(Code::kPathRefused, "the owner's bounce buffer cannot be opened: " + status.cause);
  if (may_linger(bounce_device_)) bounce_buffers_->keep(borrowed->mapping);
  return {reinterpret_cast<std::byte*>(borrowed->mapping->address), borrowed->mapping->device,
          borrowed};
}

std::vector<std::shared_ptr<const void>> DeviceImport::worth_keeping() const {
  std::vector<std::shared_ptr<const void>> found;
  for (const auto& [_, entry] : entries_) {
    if (entry.mapping && may_linger(entry.device)) found.push_back(entry.mapping);
  }
  if (bounce_buffers_) found.push_back(bounce_buffers_);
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

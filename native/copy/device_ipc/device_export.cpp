#include "copy/device_ipc/device_export.hpp"

#include "wire/listing.hpp"

namespace ferry {
namespace {

struct Exports {
  const Token process = random_token();
  std::mutex mutex;
  std::map<Token, std::weak_ptr<DeviceExport>> by_token;
};

// A buffer on the device that a peer can open, for memory that it cannot.
class BounceBuffer {
 public:
  explicit BounceBuffer(Device device)
      : staging_(device),
        handle_(OnDevice(device)->export_block(
            {reinterpret_cast<uintptr_t>(staging_.span().base), DeviceStaging::kBytes})) {}
  ~BounceBuffer() {
    attempt([this] { OnDevice(span().device)->end_export(handle_); });
  }

  Span span() const { return staging_.span(); }
  const Driver::Handle& handle() const { return handle_; }

 private:
  DeviceStaging staging_;
  Driver::Handle handle_;
};

bool is_chunk(const SharedBlock& shared) {
  return shared.sharing == SharedBlock::kFirstChunk || shared.sharing == SharedBlock::kNextChunk;
}

}  // namespace

std::shared_ptr<DeviceExport> DeviceExport::in_this_process(const Token& token) {
  Exports& exports = per_process<Exports>();
  std::lock_guard lock(exports.mutex);
  auto found = exports.by_token.find(token);
  return found == exports.by_token.end() ? nullptr : found->second.lock();
}

DeviceExport::DeviceExport(const Layout& layout) {
  for (size_t i = 0; i < layout.size(); ++i) {
    auto [low, high] = layout[i].reach();
    if (layout[i].on_device()) ranges_.push_back({layout[i].device, low, high});
  }
}

std::string DeviceExport::descriptor() {
  Pin pin(this);
  std::lock_guard lock(mutex_);
  if (pin && !std::exchange(described_, true)) why_not_ = attempt([this] { describe(); }).cause;
  Exports& exports = per_process<Exports>();
  std::string description;
  Encoder out(description);
  out.put(token_);
  out.put(exports.process);
  out.put_list<char>(pin ? why_not_ : "it has been withdrawn");
  out.put_rest<SharedBlock>(blocks_);
  if (pin) {
    std::lock_guard listed(exports.mutex);
    exports.by_token[token_] = weak_from_this();
  }
  return description;
}

void DeviceExport::describe() {
  std::ranges::sort(ranges_, {}, &Range::low);
  for (const Range& range : ranges_) {
    if (blocks_.empty() || range.high > blocks_.back().block.end()) add_blocks(range);
  }
  bool needs_socket = std::ranges::any_of(blocks_, [](const SharedBlock& shared) {
    return shared.sharing != SharedBlock::kByHandle ||
           Driver::of(shared.device.kind).importers_close_first();
  });
  if (!needs_socket) return;
  socket_.emplace(token_, [weak = weak_from_this()](std::string_view request) {
    std::shared_ptr<DeviceExport> self = weak.lock();
    Pin pin(self.get());
    if (!pin) throw Error(Code::kStale, "it has been withdrawn");
    return self->answer(request);
  });
}

void DeviceExport::add_blocks(const Range& range) {
  OnDevice driver(range.device);
  std::vector<Driver::Block> blocks = blocks_under(range.device, range.low, range.high);
  SharedBlock shared{blocks.front(), range.device, driver->uuid(range.device.index)};
  if (add_chunks(shared, blocks)) return;
  // Allocations that are adjacent here would not be adjacent in the peer.
  if (blocks.size() > 1 ||
      !attempt([&] { shared.handle = driver->export_block(shared.block); }).ok()) {
    shared.block.nbytes = blocks.back().end() - shared.block.address;
    shared.sharing = SharedBlock::kBounced;
  }
  blocks_.push_back(shared);
}

bool DeviceExport::add_chunks(SharedBlock shared, std::span<const Driver::Block> blocks) {
  size_t before = blocks_.size();
  bool continues =
      before > 0 && is_chunk(blocks_.back()) && blocks.front().address < blocks_.back().block.end();
  shared.sharing = continues ? SharedBlock::kNextChunk : SharedBlock::kFirstChunk;
  OnDevice driver(shared.device);
  for (const Driver::Block& block : blocks) {
    if (continues && block.end() <= blocks_.back().block.end()) continue;
    std::optional<Driver::Handle> id = driver->identify_chunk(block);
    if (!id) {
      blocks_.resize(before);
      return false;
    }
    blocks_.push_back({block, shared.device, shared.uuid, shared.sharing, *id});
    shared.sharing = SharedBlock::kNextChunk;
  }
  return true;
}

ExportReply DeviceExport::answer(std::string_view request) {
  Decoder in(request);
  if (in.get<ExportRequest>() == ExportRequest::kBounce) return bounce(in);
  auto index = in.get<uint64_t>();
  if (index >= blocks_.size() || !is_chunk(blocks_[index]))
    throw Error(Code::kOutOfRange, "the export has no such chunk");
  return {.descriptor = OnDevice(blocks_[index].device)->export_chunk(blocks_[index].block)};
}

ExportReply DeviceExport::bounce(Decoder spans) {
  Layout source;
  while (!spans.rest().empty()) {
    Span span = decode_span(spans);
    auto [low, high] = span.reach();
    auto after = std::ranges::upper_bound(
        blocks_, low, {}, [](const SharedBlock& shared) { return shared.block.address; });
    if (after == blocks_.begin() || high < low || high > std::prev(after)->block.end())
      throw Error(Code::kOutOfRange, "a range lies outside the export");
    span.device = std::prev(after)->device;
    source.append(std::move(span));
  }
  auto bounced = std::ranges::find(blocks_, SharedBlock::kBounced, &SharedBlock::sharing);
  if (bounced == blocks_.end() || source.nbytes() > DeviceStaging::kBytes)
    throw Error(Code::kOutOfRange, "the ranges do not fit a bounce buffer");
  // A request with no ranges only asks whether the device can export a buffer at all.
  auto buffer =
      std::make_shared<BounceBuffer>(source.on_device() ? source.device() : bounced->device);
  Extent whole{0, source.nbytes()};
  Cursor from(source, {&whole, 1});
  copy(SpanCursor(buffer->span()).cursor(), from, whole.length, kHere, Stores::kCached,
       Kernels::kAllow);
  return {.body = std::string(bytes_of(buffer->handle())), .keeper = buffer};
}

void DeviceExport::revoke() {
  close();
  wait();
}

void DeviceExport::settle() {
  auto end_exports = [blocks = blocks_] {
    for (const SharedBlock& shared : blocks) {
      if (shared.sharing == SharedBlock::kByHandle)
        attempt([&] { OnDevice(shared.device)->end_export(shared.handle); });
    }
  };
  socket_ ? socket_->close(end_exports) : end_exports();
  Exports& exports = per_process<Exports>();
  std::lock_guard lock(exports.mutex);
  exports.by_token.erase(token_);
}

}  // namespace ferry

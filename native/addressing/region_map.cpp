#include "addressing/region_map.hpp"

#include <map>

#include "base/threads.hpp"
#include "device/user_streams.hpp"

namespace ferry {
namespace {

// A local read up to this size takes about as long as handing it to another thread.
constexpr uint64_t kInlineReadBytes = 256 * KiB;
// The answer to a request up to this size may come before a wait could have begun.
constexpr uint64_t kPolledBytes = 64 * KiB;
// A bulk connection has few requests in flight, so smaller parts would leave it idle.
constexpr uint64_t kMinBulkPartBytes = 256 * KiB;

// A notification to the peer's engine. Unlike one to a region, it does not depend on earlier ones.
class EngineNotification final : public RemoteOp {
 public:
  EngineNotification(const Remote& inbox, std::string payload, Duration timeout)
      : RemoteOp(inbox.peer(), timeout), inbox_(inbox.key()), payload_(std::move(payload)) {}

  void send(Peer::Start start) { peer_->submit(shared_from_this(), {}, start); }

  bool next(InFlightRequest& sent, bool) override {
    sent.request = {.op = Op::kNotify, .region = inbox_};
    sent.body = std::move(payload_);
    return false;
  }

 private:
  void settle() override {
    RemoteOp::settle();
    peer_->count(PeerSeries::kNotify, peer_->transport(), outcome().code, 0, now() - started_);
  }

  const Instant started_ = now();
  const RegionKey inbox_;
  std::string payload_;
};

[[noreturn]] void throw_not_open() { throw Error(Code::kLinkDown, "a region is not open"); }

bool is_host_copy(const Remote& remote, const Remote::Path& path) {
  return remote.peer()->local() && path.source && !path.source->layout.on_device();
}

// An address does not say which stream works on it, so a transfer follows the default one.
std::shared_ptr<Operation> after_default_streams(const Layout& layout) {
  if (!layout.on_device()) return nullptr;
  std::set<UserStream> streams;
  for (size_t i = 0; i < layout.size(); ++i) {
    if (layout[i].on_device()) streams.insert({layout[i].device, 0});
  }
  return after_queued_work(streams);
}

TransferRequest request_for(Direction direction, std::span<const AddressBlock> blocks,
                            const RegionMap::Entry& region) {
  LocalMemory memory(blocks);
  std::vector<int64_t> here, there, lengths;
  for (auto* column : {&here, &there, &lengths}) column->reserve(blocks.size());
  for (const AddressBlock& block : blocks) {
    here.push_back(memory.next_offset(block));
    there.push_back(block.remote - region.start);
    lengths.push_back(block.length);
  }
  return TransferRequest::of_blocks(direction, std::move(memory.layout), {here, there, lengths},
                                    region.remote->listing().nbytes);
}

// The caller's thread works on each transfer for up to `inline_time` before it starts the next.
void start_all(CompoundOp& whole, std::span<const std::shared_ptr<Transfer>> transfers,
               Duration inline_time) {
  auto pin = std::make_shared<Gate::Pin>(&whole);
  Status status = attempt([&] {
    for (const auto& transfer : transfers) {
      if (whole.closed()) return;
      transfer->start();
      if (inline_time != Duration{}) transfer->progress(now() + inline_time);
      whole.add(transfer, pin);
    }
  });
  // Other parts may be under way, so the caller must not take this for "nothing was started".
  if (status.code == Code::kLinkDown) status.code = Code::kPeerLost;
  whole.seal(std::move(status));
}

void notify_after(const std::shared_ptr<CompoundOp>& data,
                  const std::shared_ptr<EngineNotification>& notification, CompoundOp& whole) {
  auto pin = std::make_shared<Gate::Pin>(&whole);
  whole.add(data, pin);
  whole.add(notification, pin);
  whole.seal();
  // A callback may run under a connection's lock, where it must leave the sending to the reactor.
  Peer::Start start = data->done() ? Peer::Start::kNow : Peer::Start::kByReactor;
  data->when_done([data, notification, start] {
    if (data->outcome().ok()) notification->send(start);
  });
}

}  // namespace

const RegionMap::Entry* RegionMap::holding(const AddressBlock& block) const {
  auto after = std::ranges::upper_bound(entries_, block.remote, {}, &Entry::start);
  if (after == entries_.begin() || block.remote + block.length > std::prev(after)->end)
    return nullptr;
  return &*std::prev(after);
}

bool RegionMap::try_read_directly(const AddressBatch& batch) const {
  if (batch.direction() != Direction::kRead || batch.given().size() != 1 ||
      batch.nbytes() > kInlineReadBytes)
    return false;
  const AddressBlock& block = batch.blocks().front();
  const Entry* region = holding(block);
  if (region == nullptr || !region->remote->peer()->local()) return false;
  Remote& remote = *region->remote;
  bool done = false;
  attempt([&] {
    Remote::Path path = remote.read_path();
    if (!is_host_copy(remote, path) || !remote.check_source().ok()) return;
    uint64_t offset = block.remote - region->start;
    TransferRequest::check_range(offset, block.length, remote.listing().nbytes);
    LocalMemory memory(batch.blocks());
    done = !memory.layout.on_device() && remote.try_read_directly(path, memory.layout, offset);
  });
  return done;
}

RegionMap::Parts RegionMap::parts_of(const AddressBatch& batch, const Options& options) const {
  std::map<const Entry*, std::vector<AddressBlock>> by_region;
  for (const AddressBlock& block : batch.blocks()) by_region[holding(block)].push_back(block);
  auto outside = [this](const AddressBlock& block) { return holding(block) == nullptr; };
  if (by_region.contains(nullptr) || (batch.given().data() != batch.blocks().data() &&
                                      std::ranges::any_of(batch.given(), outside)))
    throw_not_open();

  bool reads = batch.direction() == Direction::kRead;
  bool copies = reads && batch.nbytes() <= kInlineReadBytes;
  bool polls = by_region.size() == 1 && batch.nbytes() <= kPolledBytes;
  std::vector<TransferRequest> requests;
  for (auto& [region, blocks] : by_region) {
    // Blocks that are neighbours in the peer then move as one run.
    std::ranges::sort(blocks, {}, &AddressBlock::remote);
    Remote::Path path = region->remote->read_path();
    if (!reads && !region->remote->listing().writable) {
      throw Error(Code::kDenied,
                  "a region is read-only: its owner must register it with writable=True");
    }
    const Layout& local =
        requests.emplace_back(request_for(batch.direction(), blocks, *region)).local;
    copies &= is_host_copy(*region->remote, path) && !local.on_device();
    // Polling would hold up a program that has other transfers to start.
    polls &= !local.on_device() && region->remote->peer()->context().pending_transfers == 0 &&
             !(reads && path.source);
  }
  Parts parts{.inline_time = copies ? kForever : polls ? kSpin : Duration{}};
  bool blocking = copies || polls || (options.blocking && requests.size() == 1);
  for (auto request = requests.begin(); const auto& [region, _] : by_region) {
    // Writes land in order, so those on bulk connections would wait for each other.
    bool bulk = reads && request->plan.nbytes() >= kMinBulkPartBytes &&
                batch.nbytes() >= region->remote->peer()->target().stream->bulk_bytes;
    Transfer::Options each{.timeout = options.timeout,
                           .blocking = blocking,
                           .ready = after_default_streams(request->local),
                           .bulk = bulk};
    parts.transfers.push_back(
        std::make_shared<Transfer>(region->remote, std::move(*request++), std::move(each)));
  }
  return parts;
}

std::shared_ptr<Operation> RegionMap::start(const AddressBatch& batch, Options options) const {
  if (options.notification && (!inbox_ || inbox_->peer()->closed())) throw_not_open();
  Parts parts = parts_of(batch, options);
  if (options.blocking && !options.notification && parts.transfers.size() == 1) {
    parts.transfers.front()->start();
    return parts.transfers.front();
  }
  auto data = std::make_shared<CompoundOp>(batch.direction() == Direction::kWrite);
  auto whole = options.notification ? std::make_shared<CompoundOp>() : data;
  if (options.failures) whole->report_failure_to(std::move(options.failures));
  start_all(*data, parts.transfers, parts.inline_time);
  if (options.notification) {
    notify_after(data,
                 std::make_shared<EngineNotification>(*inbox_, std::move(*options.notification),
                                                      options.timeout),
                 *whole);
  }
  return whole;
}

}  // namespace ferry

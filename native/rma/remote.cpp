#include "rma/remote.hpp"

#include "memory/file_overlap.hpp"
#include "memory/overlap.hpp"
#include "rma/transfer.hpp"

namespace ferry {
namespace {

void copy_range(const Layout& to, const CopySource& from, uint64_t offset) {
  Extent to_range{0, to.nbytes()}, from_range{offset, to.nbytes()};
  Cursor out(to, {&to_range, 1}), in(from.layout, {&from_range, 1});
  copy(out, in, to.nbytes(), from.foreign, Stores::kCached, Kernels::kAllow);
}

void require_type(const std::string& dtype, Extent in_region, const Listing& listing) {
  auto typed = std::ranges::partition_point(listing.types, [&](const auto& each) {
    return each.range.offset + each.range.length <= in_region.offset;
  });
  for (; typed != listing.types.end() && typed->range.offset < in_region.offset + in_region.length;
       ++typed) {
    if (typed->dtype != dtype) throw Error(type_mismatch("region", printable(typed->dtype), dtype));
  }
}

void require_same_types(const Layout& local, uint64_t offset, Extent in_region,
                        const Listing& listing) {
  for (size_t i = local.index_at(offset); in_region.length > 0; ++i) {
    uint64_t step = std::min(in_region.length, local.start_of(i) + local[i].nbytes - offset);
    if (local[i].dtype) require_type(*local[i].dtype, {in_region.offset, step}, listing);
    offset += step;
    in_region = {in_region.offset + step, in_region.length - step};
  }
}

}  // namespace

Response call(const std::shared_ptr<Peer>& peer, Request request, Duration timeout,
              const Await& await, std::string body) {
  auto call = std::make_shared<Call>(peer, timeout, request, std::move(body));
  peer->submit(call, {}, Peer::Start::kByCaller);
  await(*call);
  return std::move(call->response());
}

Remote::Remote(std::shared_ptr<Peer> peer, const RegionKey& key, Duration timeout,
               const Await& await)
    : peer_(std::move(peer)), key_(key) {
  fetch_listing(0, timeout, await);
  for (const CopyBackend* backend : copy_backends()) {
    if (path_ || !peer_->local()) break;
    if (!backend->info.expected_by(peer_->context().settings.transports)) continue;
    std::string why = try_backend(*backend, timeout, await);
    if (!path_) passed_over_[&backend->info] = why;
  }
  if (std::shared_ptr<Fabric> fabric = peer_->fabric()) try_fabric(fabric, listing_);
  if (std::string why = path_ ? "" : try_stream(); !path_) passed_over_[peer_->transport()] = why;
  listing_.memory = std::string();
  peer_->attach(*this);
}

void Remote::fetch_listing(uint16_t flags, Duration timeout, const Await& await) {
  TransportSet wanted = peer_->context().settings.transports;
  for (const auto& [transport, _] : passed_over_) wanted.remove(transport->bit);
  Request request{.op = Op::kOpen, .flags = flags, .region = key_, .argument = wanted.bits};
  listing_ = Listing::decode(call(peer_, request, timeout, await).body);
}

std::string Remote::try_backend(const CopyBackend& backend, Duration timeout, const Await& await) {
  const Peer::Owner& owner = peer_->owner();
  if (std::string why = owner.memory->why_not_usable(backend); !why.empty()) return why;
  if (!owner.table) return "the owner's region table could not be mapped";
  auto offered = [&]() -> Transport {
    return listing_.memory.empty() ? nullptr : &PeerMemory::backend_of(listing_.memory).info;
  };
  // The owner offers the memory by one back end, which may be one that has not worked here.
  if (offered() && passed_over_.contains(offered())) fetch_listing(Request::kRetry, timeout, await);
  for (const auto& [bit, why] : listing_.passed_over) {
    if (bit == backend.info.bit) return printable(why);
  }
  if (offered() != &backend.info) return "the owner does not offer the region by it";

  std::shared_ptr<const CopySource> source;
  Status status = attempt([&] { source = peer_->import(key_.id, listing_); });
  if (status.code == Code::kPathRefused || status.code == Code::kUnavailable ||
      status.code == Code::kNoMemory) {
    return status.cause;
  }
  if (!status.ok()) throw Error(std::move(status));
  if (source->layout.nbytes() != listing_.nbytes)
    throw_malformed("the memory that it listed differs in size from its region");
  if (source->foreign && source->layout.has_short_runs() && !source->layout.on_device() &&
      owner.memory->why_not_allowed(peer_->transport()).empty())
    return "the region is so finely strided that the owner packs it faster";
  path_ = {&backend.info, std::move(source)};
  return {};
}

std::string Remote::try_stream() {
  std::string why = peer_->owner().memory->why_not_allowed(peer_->transport());
  if (why.empty()) path_ = {peer_->transport(), nullptr};
  return why;
}

void Remote::try_fabric(const std::shared_ptr<Fabric>& fabric, const Listing& listing) {
  std::shared_ptr<FabricImport> import;
  Status status = attempt([&] {
    if (!listing.passed_over.empty())
      throw Error(Code::kPathRefused, printable(listing.passed_over[0].second));
    import = fabric->import_memory(listing.memory);
    if (import->nbytes() != listing_.nbytes)
      throw_malformed("the memory that it listed differs in size from its region");
  });
  if (status.code != Code::kPathRefused) require(status);
  std::lock_guard lock(mutex_);
  if (status.ok()) {
    path_ = {fabric->transport(), nullptr, fabric, std::move(import)};
    return;
  }
  passed_over_[fabric->transport()] = "the owner stages the bytes, since there " + status.cause;
}

void Remote::follow_fabric() {
  std::shared_ptr<Fabric> fabric = peer_->fabric();
  {
    std::lock_guard lock(mutex_);
    if (!fabric || !path_ || fabric == path_->fabric || std::exchange(reopening_, true)) return;
  }
  auto open = std::make_shared<Call>(peer_, peer_->context().settings.timeout,
                                     Request{.op = Op::kOpen, .region = key_});
  open->when_done([weak = weak_from_this(), open = open.get(), fabric] {
    std::shared_ptr<Remote> self = weak.lock();
    if (!self) return;
    attempt([&] {
      require(open->outcome());
      self->try_fabric(fabric, Listing::decode(open->response().body));
    });
    std::lock_guard lock(self->mutex_);
    self->reopening_ = false;
  });
  peer_->submit(open, {}, Peer::Start::kByReactor);
}

Transport Remote::transport() {
  std::lock_guard lock(mutex_);
  return path_ ? path_->transport : nullptr;
}

Reasons Remote::passed_over() {
  std::lock_guard lock(mutex_);
  return passed_over_;
}

void Remote::check_blocks(Direction direction, const Layout& local,
                          std::span<const Plan::Block> blocks) const {
  bool reads = direction == Direction::kRead;
  const auto& types = listing_.types;
  if (local.typed() && !types.empty() &&
      !(types.size() == 1 && local.dtype() && *local.dtype() == types[0].dtype)) {
    for (auto [from, to, length] : blocks)
      require_same_types(local, reads ? to : from, {reads ? from : to, length}, listing_);
  }
  auto own = own_region_.lock();
  if (!own || own->closed() || own->layout().nbytes() != listing_.nbytes) return;
  const Layout &to = reads ? local : own->layout(), &from = reads ? own->layout() : local;
  if (overwrites_source(to, from, blocks) || overwrites_mapped_source(to, from, blocks)) {
    throw Error(Code::kInvalid, "the source and the destination overlap: go through a copy");
  }
}

Remote::Path Remote::read_path() {
  std::lock_guard lock(mutex_);
  if (closed_) throw Error(Code::kClosed, "the remote is closed");
  if (path_ && peer_->closed()) path_->source.reset();
  if (!path_ || peer_->closed()) throw Error(Code::kLinkDown, "the connection has ended");
  return *path_;
}

Status Remote::check_source() {
  Status status = peer_->owner().table->check(listing_.slot, key_.id);
  if (status.ok() && peer_->closed()) status = peer_->why_closed();
  if (!status.ok()) {
    // Our mapping must not keep the owner's memory from being freed.
    std::lock_guard lock(mutex_);
    if (path_) path_->source.reset();
  }
  return status;
}

void Remote::tidy() {
  if (peer_->owner().table) check_source();
}

bool Remote::try_read_directly(const Path& path, const Layout& to, uint64_t offset) {
  const CopySource& source = *path.source;
  if (source.bounce) return false;
  bool timed = peer_->sample_due(path.transport);
  Instant started = timed ? now() : Instant{};
  Plan::Block block{offset, 0, to.nbytes()};
  check_blocks(Direction::kRead, to, {&block, 1});
  Status status = check_source();
  if (status.ok()) {
    to.note_written({0, to.nbytes()});
    Gate::Pin pin(source.gate);
    status =
        source.gate && !pin ? region_closed() : attempt([&] { copy_range(to, source, offset); });
    if (Status after = check_source(); !after.ok()) {
      status = std::move(after);
      // The copy may have seen what the owner stored after it closed the region.
      Extent whole{0, to.nbytes()};
      Cursor copied(to, {&whole, 1});
      attempt([&] { erase(copied, whole.length); });
    }
  }
  if (status.code == Code::kPathRefused) return false;
  if (status.ok()) status = to.check_in_place();
  peer_->count(PeerSeries::kRead, path.transport, status.code, to.nbytes(),
               timed ? now() - started : Duration{});
  require(status);
  return true;
}

bool Remote::give_up(Transport backend, const std::string& why) {
  log(Level::kWarning,
      "reads from " + peer_->target().name + " no longer use " + backend->name + ": " + why);
  std::lock_guard lock(mutex_);
  passed_over_[backend] = why;
  path_.reset();
  return try_stream().empty();
}

std::vector<std::shared_ptr<Transfer>> Remote::track(const std::shared_ptr<Transfer>& transfer,
                                                     bool follows) {
  std::vector<std::shared_ptr<Transfer>> earlier;
  std::lock_guard lock(mutex_);
  if (closed_) throw Error(Code::kClosed, "the remote is closed");
  if (follows) {
    if (std::exchange(follow_all_, false)) unfollowed_ = pending_;
    for (const auto& [_, pending] : std::exchange(unfollowed_, {})) earlier.push_back(pending);
  }
  pending_[transfer.get()] = unfollowed_[transfer.get()] = transfer;
  return earlier;
}

void Remote::untrack(const Transfer& transfer, bool stopped_following) {
  decltype(pending_)::node_type dropped;
  std::lock_guard lock(mutex_);
  follow_all_ |= stopped_following;
  unfollowed_.erase(&transfer);
  dropped = pending_.extract(&transfer);
}

std::vector<std::shared_ptr<Operation>> Remote::background_writes() {
  std::vector<std::shared_ptr<Operation>> writes;
  std::lock_guard lock(mutex_);
  for (const auto& [_, transfer] : pending_) {
    if (transfer->report()) writes.push_back(transfer);
  }
  return writes;
}

void Remote::close() {
  peer_->detach(*this);
  std::unique_lock lock(mutex_);
  closed_ = true;
  auto pending = pending_;
  std::optional<Path> path = path_;
  if (path_) path_ = {path_->transport};
  lock.unlock();
  for (const auto& [_, transfer] : pending)
    transfer->finish({Code::kCancelled, "the remote was closed"});
  for (const auto& [_, transfer] : pending) transfer->wait();
}

}  // namespace ferry

#include "engine/remote.hpp"

#include "engine/transfer.hpp"
#include "memory/overlap.hpp"

namespace ferry {
namespace {

[[noreturn]] void pass_over(std::string why) { throw Error(Code::kPathRefused, std::move(why)); }

void copy_range(const Layout& to, const Layout& from, uint64_t offset, pid_t process) {
  Extent to_range{0, to.nbytes()}, from_range{offset, to.nbytes()};
  Cursor out(to, {&to_range, 1}), in(from, {&from_range, 1});
  copy(out, in, to.nbytes(), process, Stores::kCached);
}

void probe_cma(const Link::Owner& owner) {
  if (owner.process.pid == 0) pass_over("the owner is in another pid namespace");
  Token seen{};
  SpanCursor here(Span::contiguous(seen.data(), seen.size()));
  SpanCursor there(Span::contiguous(reinterpret_cast<void*>(owner.probe), seen.size()));
  Status status = attempt(
      [&] { copy(here.cursor, there.cursor, seen.size(), owner.process.pid, Stores::kCached); });
  if (!status.ok()) pass_over(status.cause);
  if (seen != owner.id) pass_over("the owner's pid names another process here");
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

Answer call(const std::shared_ptr<Link>& link, Request request, Duration timeout,
            const Await& await) {
  auto call = std::make_shared<Call>(link, timeout, request);
  link->submit(call, {}, Link::Start::kByCaller);
  await(*call);
  return std::move(call->answer());
}

Remote::Remote(std::shared_ptr<Link> link, const RegionKey& key, Duration timeout,
               const Await& await)
    : link_(std::move(link)),
      key_(key),
      listing_(
          Listing::decode(call(link_, {.op = Op::kOpen, .region = key}, timeout, await).body)) {
  choose_path(timeout, await);
  listing_.parts = {};
  listing_.device_export = {};
  link_->attach(*this);
}

bool Remote::allows(Transport transport) const {
  return link_->context().settings.transports.has(transport) &&
         link_->owner().transports.has(transport);
}

void Remote::choose_path(Duration timeout, const Await& await) {
  std::vector<Transport> candidates{link_->transport()};
  if (link_->local()) candidates = {Transport::kMapped, Transport::kCma, Transport::kRing};
  for (Transport transport : candidates) {
    try {
      path_ = {transport, source_for(transport, timeout, await)};
      return;
    } catch (const Error& error) {
      Code code = error.code();
      if (code != Code::kPathRefused && code != Code::kUnavailable && code != Code::kNoMemory)
        throw;
      passed_over_[transport] = error.what();
    }
  }
}

std::shared_ptr<const Remote::Source> Remote::source_for(Transport transport, Duration timeout,
                                                         const Await& await) {
  const Link::Owner& owner = link_->owner();
  if (!link_->context().settings.transports.has(transport))
    pass_over("not among this engine's transports");
  if (!owner.transports.has(transport)) pass_over("not among the owner's transports");
  if (transport == link_->transport()) return nullptr;
  if (!owner.process.same_user) pass_over("the owner runs as another user");
  if (!owner.table) pass_over("the owner's region table could not be mapped");
  auto source = transport == Transport::kMapped ? map_source(timeout, await) : process_source();
  if (source->layout.nbytes() != listing_.nbytes) throw_malformed("the spans do not add up");
  return source;
}

std::shared_ptr<const Remote::Source> Remote::map_source(Duration timeout, const Await& await) {
  for (const Listing::Part& part : listing_.parts) {
    if (part.place.segment == 0 && !part.span.on_device())
      pass_over("the region's memory is not all from engine.empty");
  }
  auto source = std::make_shared<Source>();
  for (auto [span, place] : listing_.parts) {
    if (span.on_device()) {
      add_device_span(*source, span);
      continue;
    }
    auto import = link_->imports().find(place.segment);
    if (!import) {
      Request request{.op = Op::kMap, .region = key_, .argument = place.segment};
      Answer answer = call(link_, request, timeout, await);
      import = link_->imports().add(place.segment, place.segment_bytes, answer.descriptor);
    }
    if (import->nbytes != place.segment_bytes) throw_malformed("a segment has changed its size");
    span.base = import->mapping.data() + place.offset;
    span.raw = false;
    source->layout.append(std::move(span));
    if (source->mappings.empty() || source->mappings.back() != import)
      source->mappings.push_back(import);
  }
  return source;
}

void Remote::add_device_span(Source& source, const Span& span) {
  if (!source.devices) source.devices = link_->device_import(key_.id, listing_);
  source.layout.append(source.devices->translate(span));
}

// A region that is partly on a device has those parts mapped.
std::shared_ptr<const Remote::Source> Remote::process_source() {
  auto on_host = [](const Listing::Part& part) { return !part.span.on_device(); };
  if (on_device_ && !(allows(Transport::kMapped) && std::ranges::any_of(listing_.parts, on_host))) {
    pass_over("it cannot reach device memory");
  }
  probe_cma(link_->owner());
  auto source = std::make_shared<Source>();
  source->process = link_->owner().process.pid;
  for (const Listing::Part& part : listing_.parts) {
    on_host(part) ? source->layout.append(part.span) : add_device_span(*source, part.span);
  }
  if (source->layout.fine() && allows(Transport::kRing)) {
    pass_over("the region is so finely strided that the owner packs it faster");
  }
  return source;
}

std::optional<Transport> Remote::transport() {
  std::lock_guard lock(mutex_);
  return path_ ? std::optional(path_->transport) : std::nullopt;
}

std::map<Transport, std::string> Remote::passed_over() {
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
  if (own && !own->closed() && own->layout().nbytes() == listing_.nbytes &&
      overwrites_source(reads ? local : own->layout(), reads ? own->layout() : local, blocks)) {
    throw Error(Code::kInvalid, "the source and the destination overlap: go through a copy");
  }
}

Remote::Path Remote::read_path() {
  std::lock_guard lock(mutex_);
  if (closed_) throw Error(Code::kClosed, "the remote is closed");
  if (path_ && link_->closed()) path_->source.reset();
  if (!path_ || link_->closed()) throw Error(Code::kLinkDown, "the connection has ended");
  return *path_;
}

Status Remote::check_source() {
  Status status = link_->owner().table->check(listing_.slot, key_.id);
  if (status.ok() && link_->closed()) status = link_->why_closed();
  if (!status.ok()) {
    // Our mapping must not keep the owner's memory from being freed.
    std::lock_guard lock(mutex_);
    if (path_) path_->source.reset();
  }
  return status;
}

void Remote::tidy() {
  if (link_->owner().table) check_source();
}

bool Remote::try_read_directly(const Source& source, Transport transport, const Layout& to,
                               uint64_t offset) {
  Plan::Block block{offset, 0, to.nbytes()};
  check_blocks(Direction::kRead, to, {&block, 1});
  Status status = check_source();
  if (status.ok()) {
    to.note_written({0, to.nbytes()});
    Gate::Pin pin(source.gate());
    status = source.gate() && !pin
                 ? region_closed()
                 : attempt([&] { copy_range(to, source.layout, offset, source.process); });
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
  Stats& stats = link_->context().stats;
  if (!status.ok()) {
    ++stats.failed;
    throw Error(std::move(status));
  }
  stats.count(transport, Direction::kRead, to.nbytes());
  return true;
}

bool Remote::give_up_cma(const std::string& why) {
  std::lock_guard lock(mutex_);
  passed_over_[Transport::kCma] = why;
  path_.reset();
  if (allows(Transport::kRing)) path_ = {Transport::kRing, nullptr};
  return path_.has_value();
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
  link_->detach(*this);
  std::unique_lock lock(mutex_);
  closed_ = true;
  auto pending = pending_;
  std::shared_ptr<const Source> source = path_ ? std::move(path_->source) : nullptr;
  lock.unlock();
  for (const auto& [_, transfer] : pending)
    transfer->finish({Code::kCancelled, "the remote was closed"});
  for (const auto& [_, transfer] : pending) transfer->wait();
}

}  // namespace ferry

#include "rma/regions.hpp"

namespace ferry {
namespace {

struct OwnRegions {
  std::mutex mutex;
  std::map<Token, std::weak_ptr<const Region>> by_secret;
};

}  // namespace

std::weak_ptr<const Region> Region::in_this_process(const RegionKey& key) {
  OwnRegions& own = per_process<OwnRegions>();
  std::lock_guard lock(own.mutex);
  auto found = own.by_secret.find(key.secret);
  return found == own.by_secret.end() ? std::weak_ptr<const Region>() : found->second;
}

Region::Region(Layout layout, bool writable, std::string description)
    : key_{0, random_token()},
      layout_(std::move(layout)),
      writable_(writable),
      board_(std::move(description)) {
  if (writable_) layout_.require_disjoint();
}

Listing Region::listing(TransportSet wanted, std::vector<std::shared_ptr<Segment>>& segments) {
  Listing listing;
  listing.nbytes = layout_.nbytes();
  listing.writable = writable_;
  listing.slot = slot_;
  std::tie(listing.sequence, listing.description) = board_.read();
  const std::string* previous = nullptr;
  for (size_t i = 0; i < layout_.size(); previous = layout_[i++].dtype) {
    const Span& span = layout_[i];
    if (span.dtype == nullptr) continue;
    if (span.dtype != previous) listing.types.push_back({{layout_.start_of(i), 0}, *span.dtype});
    listing.types.back().range.length += span.nbytes;
  }
  if (wanted.bits == 0) return listing;
  Pin pin(this);
  if (!pin) throw Error(region_closed());
  listing.on_device = layout_.on_device();
  Reasons passed_over;
  if (auto offer = exported_.offer(layout_, wanted, &passed_over)) {
    listing.memory = ExportedMemory::describe(*offer, layout_);
    segments = std::move(offer->segments);
  }
  for (const auto& [transport, why] : passed_over)
    listing.passed_over.emplace_back(transport->bit, why);
  return listing;
}

Listing Region::listing(const std::shared_ptr<Fabric>& fabric) {
  std::vector<std::shared_ptr<Segment>> none;
  Listing listing = this->listing({}, none);
  Pin pin(this);
  if (!pin) throw Error(region_closed());
  Status offered = attempt([&] { listing.memory = exported_.offer(layout_, fabric); });
  if (!offered.ok()) listing.passed_over.emplace_back(fabric->transport()->bit, offered.cause);
  return listing;
}

void Region::note_written(std::span<const Extent> extents) {
  Pin pin(this);
  for (size_t i = 0; pin && i < extents.size(); ++i) layout_.note_written(extents[i]);
}

void Regions::add(const std::shared_ptr<Region>& region) {
  std::lock_guard lock(mutex_);
  if (!table_) throw Error(Code::kClosed, "the engine is closed");
  if (by_id_.size() == RegionTable::kSlots) {
    throw Error(Code::kUnavailable,
                "an engine holds at most " + std::to_string(RegionTable::kSlots) + " open regions");
  }
  region->key_.id = ++last_id_;
  region->slot_ = free_slots_.empty() ? by_id_.size() : free_slots_.back();
  by_id_[last_id_] = region;
  if (!free_slots_.empty()) free_slots_.pop_back();
  table_->set(region->slot_, last_id_);
  OwnRegions& own = per_process<OwnRegions>();
  std::lock_guard own_lock(own.mutex);
  own.by_secret[region->key_.secret] = region;
}

void Regions::close(Region& region) {
  {
    std::lock_guard lock(mutex_);
    if (by_id_.erase(region.key_.id) > 0) {
      table_->set(region.slot_, 0);
      free_slots_.push_back(region.slot_);
      if (region.published_at_) by_position_.erase(*region.published_at_);
      by_name_.erase(region.name_);
    }
  }
  OwnRegions& own = per_process<OwnRegions>();
  std::unique_lock own_lock(own.mutex);
  own.by_secret.erase(region.key_.secret);
  own_lock.unlock();
  region.close();
  region.board_.wake_watchers();
  region.wait();
  region.exported_.revoke();
  region.registered_.end();
}

void Regions::close_all() {
  std::unique_lock lock(mutex_);
  while (!by_id_.empty()) {
    std::shared_ptr<Region> region = by_id_.begin()->second;
    lock.unlock();
    close(*region);
    lock.lock();
  }
  table_.reset();
}

std::shared_ptr<Region> Regions::find(uint64_t id) {
  std::lock_guard lock(mutex_);
  auto found = by_id_.find(id);
  if (found == by_id_.end()) throw Error(region_closed());
  return found->second;
}

size_t Regions::count() {
  std::lock_guard lock(mutex_);
  return by_id_.size();
}

void Regions::publish(Region& region, uint64_t position) {
  std::lock_guard lock(mutex_);
  if (!by_id_.contains(region.key_.id)) throw Error(Code::kClosed, "the region is closed");
  Published entry{position, region.layout().nbytes(), region.key_};
  if (region.published_at_ || !by_position_.emplace(position, entry).second) {
    throw Error(Code::kInvalid, "the region or the position is published already");
  }
  region.published_at_ = position;
}

void Regions::publish(Region& region, const std::string& name) {
  std::lock_guard lock(mutex_);
  if (!by_id_.contains(region.key_.id)) throw Error(Code::kClosed, "the region is closed");
  if (!by_name_.try_emplace(name, 0, region.layout().nbytes(), region.key_).second)
    throw Error(Code::kInvalid, "this engine already has a share named '" + name + "'");
  region.name_ = name;
}

Regions::Published Regions::look_up(const std::string& name) {
  std::lock_guard lock(mutex_);
  if (auto found = by_name_.find(name); found != by_name_.end()) return found->second;
  throw Error(Code::kOutOfRange, "nothing is published under that name");
}

Regions::Published Regions::look_up(uint64_t position) {
  std::lock_guard lock(mutex_);
  auto after = by_position_.upper_bound(position);
  if (after != by_position_.begin()) {
    const Published& found = std::prev(after)->second;
    if (position - found.position < found.nbytes) return found;
  }
  throw Error(Code::kOutOfRange, "nothing is published at that position");
}

}  // namespace ferry

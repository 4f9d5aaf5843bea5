#include "engine/regions.hpp"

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
      versions_(std::move(description)),
      places_(layout_.size()),
      device_export_(layout_.on_device() ? DeviceExport::of(layout_) : nullptr) {
  if (writable_) layout_.require_disjoint();
  for (size_t i = 0; i < layout_.size(); ++i) {
    auto [low, high] = layout_[i].reach();
    if (std::shared_ptr<Segment> segment = Segment::holding(low, high)) {
      places_[i] = {segment->id(), segment->offset_of(layout_[i].base), segment->nbytes()};
      segments_[segment->id()] = segment;
    }
  }
}

Listing Region::listing(bool with_addresses) {
  Listing listing;
  listing.nbytes = layout_.nbytes();
  listing.writable = writable_;
  listing.slot = slot_;
  std::tie(listing.sequence, listing.description) = versions_.snapshot();
  const std::string* previous = nullptr;
  for (size_t i = 0; i < layout_.size(); previous = layout_[i++].dtype) {
    const Span& span = layout_[i];
    if (span.dtype == nullptr) continue;
    if (span.dtype != previous) listing.types.push_back({{layout_.start_of(i), 0}, *span.dtype});
    listing.types.back().range.length += span.nbytes;
  }
  for (size_t i = 0; with_addresses && i < layout_.size(); ++i) {
    listing.parts.push_back({layout_[i], places_[i]});
  }
  if (with_addresses && device_export_) listing.device_export = device_export_->description();
  return listing;
}

void Region::note_written(std::span<const Extent> extents) {
  Pin pin(this);
  for (size_t i = 0; pin && i < extents.size(); ++i) layout_.note_written(extents[i]);
}

const Segment* Region::segment(uint64_t id) const {
  auto found = segments_.find(id);
  return found == segments_.end() ? nullptr : found->second.get();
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
    }
  }
  OwnRegions& own = per_process<OwnRegions>();
  std::unique_lock own_lock(own.mutex);
  own.by_secret.erase(region.key_.secret);
  own_lock.unlock();
  region.close();
  region.wait();
  if (region.device_export_) region.device_export_->withdraw();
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

std::shared_ptr<Region> Regions::find(const RegionKey& key) {
  std::lock_guard lock(mutex_);
  auto found = by_id_.find(key.id);
  if (found == by_id_.end()) throw Error(region_closed());
  if (!same_secret(found->second->key_.secret, key.secret)) {
    throw Error(Code::kDenied, "the ticket's secret is wrong");
  }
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

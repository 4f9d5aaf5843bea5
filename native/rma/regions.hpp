#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "base/gate.hpp"
#include "device/registered_memory.hpp"
#include "net/peer_memory.hpp"
#include "rma/board.hpp"
#include "rma/region_table.hpp"
#include "wire/frames.hpp"
#include "wire/listing.hpp"

namespace ferry {

// Memory that its owner has opened to the holders of a key. Touch it only under a pin.
class Region : public Gate {
 public:
  Region(Layout layout, bool writable, std::string description);
  // Empty unless an engine of this process serves the region.
  static std::weak_ptr<const Region> in_this_process(const RegionKey& key);

  const RegionKey& key() const { return key_; }
  const Layout& layout() const { return layout_; }
  bool writable() const { return writable_; }
  Board& board() { return board_; }

  // Offers the memory by the best of the `wanted` back ends. The peer needs `segments` for that.
  Listing listing(TransportSet wanted, std::vector<std::shared_ptr<Segment>>& segments);
  // Offers the memory to the peer of a fabric, which takes too long for a reactor.
  Listing listing(const std::shared_ptr<Fabric>& fabric);
  // Tells autograd that a peer changes these bytes.
  void note_written(std::span<const Extent> extents);

 private:
  friend class Regions;

  RegionKey key_;
  uint32_t slot_ = 0;
  std::optional<uint64_t> published_at_;
  std::string name_;
  const Layout layout_;
  const bool writable_;
  Board board_;
  ExportedMemory exported_;
  RegisteredMemory registered_{layout_};
};

// An engine's open regions.
class Regions {
 public:
  struct Published {
    uint64_t position;
    uint64_t nbytes;
    RegionKey key;
  };

  RegionTable& table() { return *table_; }

  void add(const std::shared_ptr<Region>& region);
  // Once this returns, no peer changes the memory, and no read that sees it change succeeds.
  void close(Region& region);
  void close_all();
  // Throws unless the region is open. It is for the caller to check the secret.
  std::shared_ptr<Region> find(uint64_t id);
  size_t count();

  // For APIs that have no tickets: from now on any peer with the engine's key may look up the keys
  // of published regions, by a position of the owner's choosing.
  void start_publishing() { publishing_ = true; }
  bool publishing() const { return publishing_; }
  void publish(Region& region, uint64_t position);
  Published look_up(uint64_t position);
  // The same by name.
  void publish(Region& region, const std::string& name);
  Published look_up(const std::string& name);

 private:
  std::mutex mutex_;
  std::optional<RegionTable> table_{std::in_place};
  std::unordered_map<uint64_t, std::shared_ptr<Region>> by_id_;
  std::map<uint64_t, Published> by_position_;
  std::map<std::string, Published> by_name_;
  std::vector<uint32_t> free_slots_;
  uint64_t last_id_ = 0;
  std::atomic<bool> publishing_{false};
};

}  // namespace ferry

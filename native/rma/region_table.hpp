#pragma once

#include "base/status.hpp"
#include "memory/mapping.hpp"

namespace ferry {

// Shared memory in which an owner shows local readers that it lives and which regions are open.
// A reader looks before and after its copy: no round trip, and no reader can hold up a close.
class RegionTable {
 public:
  static constexpr uint32_t kSlots = 1 << 20;

  // The owner's.
  RegionTable();
  // A reader's view.
  explicit RegionTable(const UniqueFd& memfd);

  const UniqueFd& memfd() const { return memfd_; }

  // The owner lives from the first call to the second, or until the calling thread dies.
  void claim();
  void abandon();
  void set(uint32_t slot, uint64_t region_id);

  // Orders itself after the reader's earlier loads.
  Status check(uint32_t slot, uint64_t region_id) const;

 private:
  struct Contents;

  Contents& contents() const;

  UniqueFd memfd_;
  Mapping mapping_;
};

Status region_closed();
Status engine_gone();

}  // namespace ferry

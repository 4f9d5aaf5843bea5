#pragma once

#include "base/status.hpp"
#include "memory/mapping.hpp"

namespace ferry {

// Shared memory in which an owner shows local readers that it lives and which regions are open.
// A reader looks before and after its copy: no round trip, and no reader can hold up a close.
class RegionTable {
 public:
  static constexpr uint32_t kSlots = 1 << 20;

  // Creates the owner's table.
  RegionTable();
  // Maps an owner's table for a reader.
  explicit RegionTable(const UniqueFd& memfd);

  const UniqueFd& memfd() const { return memfd_; }

  // The owner counts as alive from `claim` to `abandon`, or until the calling thread dies.
  void claim();
  void abandon();
  void set(uint32_t slot, uint64_t region_id);

  // The check is ordered after the reader's earlier loads.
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

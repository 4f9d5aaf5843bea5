#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "memory/mapping.hpp"

namespace ferry {

// Memory of this process that local peers can map. A word after its end holds its id while it is
// in use, so that peers can tell which one a descriptor is, and let go of it without being told.
class Segment {
 public:
  static std::shared_ptr<Segment> create(uint64_t nbytes);
  // The segment that holds all of these addresses, or null.
  static std::shared_ptr<Segment> holding(uintptr_t low, uintptr_t high);

  explicit Segment(uint64_t nbytes);
  ~Segment();

  // An id is never reused in this process.
  uint64_t id() const { return id_; }
  std::byte* data() const { return mapping_.data(); }
  uint64_t nbytes() const { return nbytes_; }
  const UniqueFd& memfd() const { return memfd_; }
  uint64_t offset_of(const void* address) const {
    return static_cast<const std::byte*>(address) - data();
  }

  // Backs a range that the caller is about to hand out with huge pages, where the kernel can.
  void prepare(Extent range);
  // Returns the memory of whole huge pages to the system.
  void discard(Extent range);

 private:
  ForkGeneration generation_;
  uint64_t id_;
  uint64_t nbytes_;
  std::vector<std::atomic<bool>> prepared_;  // For each huge page.
  UniqueFd memfd_;
  Mapping mapping_;
};

// One peer's segments, mapped here for reading.
class Imports {
 public:
  struct Import {
    Mapping mapping;
    uint64_t nbytes;
  };

  void add(const UniqueFd& memfd);
  std::shared_ptr<const Import> find(uint64_t id);
  // Unmaps the segments that the peer has freed.
  void sweep();
  void clear();

 private:
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<const Import>> by_id_;
};

}  // namespace ferry

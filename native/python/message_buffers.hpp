#pragma once

#include <map>
#include <memory>

#include "memory/layout.hpp"

namespace ferry::python {

// The memory of a pending send or receive. A receive that overwrites what a send has yet to read
// would change that message, so the later of the two is refused. Use it under the GIL.
//
// Every message has one, so the usual case allocates nothing: one contiguous buffer, with nothing
// pending in the other direction.
class MessageBuffer {
 public:
  // Throws if it overlaps a buffer of the other direction, unless that has the same `owner`.
  MessageBuffer(const Layout& layout, bool receives, const void* owner);
  // The copy has no owner.
  MessageBuffer(const MessageBuffer& original);
  ~MessageBuffer();

 private:
  // Spans by the bit width of their reach and their lowest address, with their highest address.
  using Key = std::pair<int, uintptr_t>;
  using Index = std::multimap<Key, std::pair<uintptr_t, MessageBuffer*>>;

  // The buffers of one direction. They are indexed only once the other direction asks.
  struct Direction {
    MessageBuffer* unindexed = nullptr;
    Index index;
  };

  static Direction& direction(bool receives);
  bool overlaps_any(Direction& others);
  const Layout& layout();
  size_t size() const { return layout_ ? layout_->size() : 1; }
  std::pair<uintptr_t, uintptr_t> reach(size_t span) const;
  void link();
  void unlink();
  void add_to_index();

  std::byte* const base_;
  const uint64_t nbytes_;
  std::shared_ptr<const Layout> layout_;  // For one contiguous buffer, null until it is needed.
  const void* const owner_;
  Direction& direction_;
  MessageBuffer *next_ = nullptr, **link_to_this_ = nullptr;  // While it is unindexed.
  std::vector<Index::iterator> entries_;
};

}  // namespace ferry::python

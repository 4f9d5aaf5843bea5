#include "python/message_buffers.hpp"

#include <bit>
#include <set>

#include "base/unique_fd.hpp"
#include "memory/overlap.hpp"

namespace ferry::python {

MessageBuffer::Direction& MessageBuffer::direction(bool receives) {
  struct Both {
    ForkGeneration generation;
    Direction sends, receives;
  };
  static Both* both = nullptr;  // The GIL guards it, which is cheaper than `per_process`.
  if (both == nullptr || both->generation.inherited()) both = new Both();
  return receives ? both->receives : both->sends;
}

MessageBuffer::MessageBuffer(const Layout& layout, bool receives, const void* owner)
    : base_(layout[0].base),
      nbytes_(layout.nbytes()),
      owner_(owner),
      direction_(direction(receives)) {
  if (layout[0].run != nbytes_) layout_ = std::make_shared<Layout>(layout);
  if (overlaps_any(direction(!receives))) {
    throw Error(Code::kInvalid, std::string("the buffer overlaps that of a pending ") +
                                    (receives ? "send" : "receive") +
                                    ": wait for that first, or go through a copy");
  }
  link();
}

MessageBuffer::MessageBuffer(const MessageBuffer& original)
    : base_(original.base_),
      nbytes_(original.nbytes_),
      layout_(original.layout_),
      owner_(nullptr),
      direction_(original.direction_) {
  link();
}

MessageBuffer::~MessageBuffer() {
  if (link_to_this_) {
    unlink();
  } else {
    for (Index::iterator entry : entries_) direction_.index.erase(entry);
  }
}

void MessageBuffer::link() {
  link_to_this_ = &direction_.unindexed;
  next_ = direction_.unindexed;
  direction_.unindexed = this;
  if (next_) next_->link_to_this_ = &next_;
}

void MessageBuffer::unlink() {
  *link_to_this_ = next_;
  if (next_) next_->link_to_this_ = link_to_this_;
  link_to_this_ = nullptr;
}

const Layout& MessageBuffer::layout() {
  if (!layout_) {
    auto layout = std::make_shared<Layout>();
    layout->append(Span::contiguous(base_, nbytes_));
    layout_ = std::move(layout);
  }
  return *layout_;
}

void MessageBuffer::add_to_index() {
  Index added;
  std::vector<Index::iterator> entries;
  for (size_t i = 0; i < size(); ++i) {
    auto [low, high] = reach(i);
    entries.push_back(added.insert({{std::bit_width(high - low), low}, {high, this}}));
  }
  // Nothing throws from here on.
  for (auto& entry : entries) entry = direction_.index.insert(added.extract(entry));
  entries_ = std::move(entries);
  unlink();
}

std::pair<uintptr_t, uintptr_t> MessageBuffer::reach(size_t span) const {
  auto start = reinterpret_cast<uintptr_t>(base_);
  return layout_ ? (*layout_)[span].reach() : std::pair(start, start + nbytes_);
}

bool MessageBuffer::overlaps_any(Direction& others) {
  for (MessageBuffer *other = others.unindexed, *next; other != nullptr; other = next) {
    next = other->next_;
    if (other->owner_ != owner_) other->add_to_index();
  }
  if (others.index.empty()) return false;
  const Index& index = others.index;
  std::set<MessageBuffer*> near;
  for (auto first = index.begin(); first != index.end();) {
    int width = first->first.first;
    uintptr_t longest = (uintptr_t{2} << (width - 1)) - 1;
    for (size_t i = 0; i < size(); ++i) {
      auto [low, high] = reach(i);
      for (auto each = index.lower_bound({width, low - std::min(low, longest)});
           each != index.end() && each->first < Key{width, high}; ++each) {
        auto [end, other] = each->second;
        if (end > low && other->owner_ != owner_) near.insert(other);
      }
    }
    first = index.lower_bound({width + 1, 0});
  }
  // Strided arrays may interleave without a byte in common.
  return std::ranges::any_of(near, [&](auto* other) { return overlap(layout(), other->layout()); });
}

}  // namespace ferry::python

#pragma once

#include <sys/uio.h>

#include <span>

#include "memory/layout.hpp"

namespace ferry {

enum class Stores { kCached, kStreaming };

// Walks the memory under some extents of a layout. Both must outlive it, the extents must lie
// inside the layout, and nobody may ask for more bytes than they have left.
class Cursor {
 public:
  // Equal runs at equal distances.
  struct Row {
    std::byte* first;
    uint64_t length;
    uint64_t count;
    int64_t stride;
  };

  // The next bytes, as far as they lie in one span and one extent.
  struct Stretch {
    const Span* span;
    uint64_t length;
    uint64_t offset;  // In the span.
  };

  Cursor() = default;
  Cursor(const Layout& layout, std::span<const Extent> extents)
      : layout_(&layout), next_extent_(extents.data()) {}

  const Layout& layout() const { return *layout_; }

  // Takes the next adjacent bytes, `limit` at most.
  iovec take_run(uint64_t limit);
  // Lists the next runs without taking them, and returns how many. `nbytes` is the most to list on
  // entry and the amount listed on return.
  size_t peek(std::span<iovec> runs, uint64_t& nbytes) const;
  void skip(uint64_t nbytes);

  // Takes at most `limit` bytes in `max_count` runs.
  Row take_row(uint64_t limit, uint64_t max_count);
  // Takes as many of the next bytes, `limit` at most, as one span can describe.
  Span take_span(uint64_t limit);
  // Returns the next stretch without advancing the cursor.
  Stretch stretch();

  // The bytes must be on the host, and not raw.
  void gather(std::byte* out, uint64_t nbytes, Stores stores);
  void scatter(const std::byte* in, uint64_t nbytes, Stores stores);

 private:
  void reach_extent();

  const Layout* layout_ = nullptr;
  const Extent* next_extent_ = nullptr;
  Extent rest_{0, 0};
  size_t span_index_ = 0;
};

// A cursor over all of one span.
class SpanCursor {
 public:
  explicit SpanCursor(Span span) : whole_{0, span.nbytes} {
    layout_.append(std::move(span));
    cursor_ = Cursor(layout_, {&whole_, 1});
  }
  SpanCursor(const SpanCursor&) = delete;
  SpanCursor& operator=(const SpanCursor&) = delete;

  Cursor& cursor() { return cursor_; }

 private:
  Cursor cursor_;
  Layout layout_;
  Extent whole_;
};

}  // namespace ferry

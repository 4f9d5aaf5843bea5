#include "memory/cursor.hpp"

#include <algorithm>
#include <cstring>

#include "memory/streaming_copy.hpp"

namespace ferry {
namespace {

template <size_t Length>
void copy_items(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + i * to_stride, from + i * from_stride, Length);
}

void copy_runs(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
               uint64_t length, int64_t count, Stores stores) {
  switch (length) {
    case 1:
      return copy_items<1>(to, to_stride, from, from_stride, count);
    case 2:
      return copy_items<2>(to, to_stride, from, from_stride, count);
    case 4:
      return copy_items<4>(to, to_stride, from, from_stride, count);
    case 8:
      return copy_items<8>(to, to_stride, from, from_stride, count);
  }
  for (int64_t i = 0; i < count; ++i) {
    if (stores == Stores::kStreaming) {
      streaming_copy(to + i * to_stride, from + i * from_stride, length);
    } else {
      // A region can be read into itself.
      std::memmove(to + i * to_stride, from + i * from_stride, length);
    }
  }
}

}  // namespace

void Cursor::reach_extent() {
  while (rest_.length == 0) rest_ = *next_extent_++;
}

Cursor::Stretch Cursor::stretch() {
  reach_extent();
  if (rest_.offset - layout_->start_of(span_index_) >= (*layout_)[span_index_].nbytes) {
    span_index_ = layout_->index_at(rest_.offset);
  }
  const Span& span = (*layout_)[span_index_];
  uint64_t offset = rest_.offset - layout_->start_of(span_index_);
  return {&span, std::min(rest_.length, span.nbytes - offset), offset};
}

Cursor::Row Cursor::take_row(uint64_t limit, uint64_t max_count) {
  const Span& span = *stretch().span;
  uint64_t offset = rest_.offset - layout_->start_of(span_index_);
  limit = std::min(limit, rest_.length);

  Row row{nullptr, 0, 1, 0};
  int64_t distance = 0;
  if (!span.axes.empty()) {
    uint64_t index = offset / span.run;
    offset %= span.run;
    const Axis& innermost = span.axes.back();
    if (offset == 0 && limit >= span.run) {
      row.count =
          std::min({max_count, limit / span.run, innermost.count - index % innermost.count});
      row.stride = innermost.stride;
    }
    for (auto axis = span.axes.rbegin(); axis != span.axes.rend(); ++axis) {
      distance += static_cast<int64_t>(index % axis->count) * axis->stride;
      index /= axis->count;
    }
  }
  // Integer arithmetic, since a raw base may point at nothing.
  row.first =
      reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(span.base) + distance + offset);
  row.length = std::min(limit, span.run - offset);
  rest_.offset += row.length * row.count;
  rest_.length -= row.length * row.count;
  return row;
}

Span Cursor::take_span(uint64_t limit) {
  auto [whole, length, offset] = stretch();
  limit = std::min(limit, length);
  iovec run = Cursor(*this).take_run(limit);
  Span part = *whole;
  part.base = static_cast<std::byte*>(run.iov_base);
  part.nbytes = part.run = run.iov_len;
  part.axes.clear();
  // An axis can be added for as long as all those inside it are taken whole.
  bool inner_whole = part.run == whole->run;
  uint64_t index = offset / whole->run;
  for (auto axis = whole->axes.rbegin(); inner_whole && axis != whole->axes.rend(); ++axis) {
    uint64_t count = std::min(axis->count - index % axis->count, limit / part.nbytes);
    if (count > 1) part.axes.insert(part.axes.begin(), {count, axis->stride});
    part.nbytes *= count;
    inner_whole = count == axis->count;
    index /= axis->count;
  }
  skip(part.nbytes);
  return part;
}

iovec Cursor::take_run(uint64_t limit) {
  Row row = take_row(limit, 1);
  return {row.first, row.length};
}

size_t Cursor::peek(std::span<iovec> runs, uint64_t& nbytes) const {
  Cursor ahead = *this;
  uint64_t left = nbytes;
  size_t count = 0;
  uintptr_t end = 0;
  for (size_t taken = 0; left > 0 && taken < runs.size(); ++taken) {
    iovec run = ahead.take_run(left);
    left -= run.iov_len;
    // The kernel looks up and pins each run apart, so neighbours are joined.
    if (count > 0 && reinterpret_cast<uintptr_t>(run.iov_base) == end) {
      runs[count - 1].iov_len += run.iov_len;
    } else {
      runs[count++] = run;
    }
    end = reinterpret_cast<uintptr_t>(run.iov_base) + run.iov_len;
  }
  nbytes -= left;
  return count;
}

void Cursor::skip(uint64_t nbytes) {
  while (nbytes > 0) {
    reach_extent();
    uint64_t step = std::min(nbytes, rest_.length);
    rest_.offset += step;
    rest_.length -= step;
    nbytes -= step;
  }
}

void Cursor::gather(std::byte* out, uint64_t nbytes, Stores stores) {
  for (std::byte* end = out + nbytes; out < end;) {
    Row row = take_row(end - out, UINT64_MAX);
    copy_runs(out, row.length, row.first, row.stride, row.length, row.count, stores);
    out += row.length * row.count;
  }
}

void Cursor::scatter(const std::byte* in, uint64_t nbytes, Stores stores) {
  for (const std::byte* end = in + nbytes; in < end;) {
    Row row = take_row(end - in, UINT64_MAX);
    copy_runs(row.first, row.stride, in, row.length, row.length, row.count, stores);
    in += row.length * row.count;
  }
}

}  // namespace ferry

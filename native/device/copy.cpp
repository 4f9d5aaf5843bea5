#include "device/copy.hpp"

namespace ferry {
namespace {

enum class Route { kOnHost, kAcross, kStaged };

Route route_between(const Span& to, const Span& from) {
  if (!to.on_device() && !from.on_device()) return Route::kOnHost;
  if (to.device.kind != from.device.kind || to.has_short_runs() || from.has_short_runs())
    return Route::kStaged;
  bool connected = to.device == from.device || OnDevice(to.device)->connect_to(from.device.index);
  return connected ? Route::kAcross : Route::kStaged;
}

// The route of the next bytes, and how many take it. A batch of small blocks thus shares one wait.
std::pair<Route, uint64_t> next_leg(Cursor to, Cursor from, uint64_t limit) {
  std::optional<Route> route;
  uint64_t nbytes = 0;
  while (nbytes < limit) {
    Cursor::Stretch out = to.stretch(), in = from.stretch();
    Route next = route_between(*out.span, *in.span);
    if (route.value_or(next) != next) break;
    route = next;
    if (route == Route::kStaged) limit = std::min(limit, Staging::kBytes);
    uint64_t step = std::min({out.length, in.length, limit - nbytes});
    to.skip(step);
    from.skip(step);
    nbytes += step;
  }
  return {*route, nbytes};
}

void start_across(DeviceCopies& copies, Cursor& to, Cursor& from, uint64_t nbytes) {
  while (nbytes > 0) {
    iovec in = Cursor(from).take_run(nbytes);
    Device device = to.stretch().span->device;
    iovec out = to.take_run(in.iov_len);
    copies.start(device, {Driver::Way::kAcross, static_cast<std::byte*>(out.iov_base),
                          static_cast<std::byte*>(in.iov_base), out.iov_len});
    from.skip(out.iov_len);
    nbytes -= out.iov_len;
  }
}

// A driver copies a whole row in one call only if its stride is positive. Downloads and uploads
// give it such a stride, and do the rest in the staging buffer.

void reverse_runs(std::byte* runs, const Cursor::Row& row) {
  for (std::byte* last = runs + (row.count - 1) * row.length; runs < last; last -= row.length) {
    runs = std::swap_ranges(last, last + row.length, runs);
  }
}

Cursor::Row ascending(Cursor::Row row) {
  if (row.stride >= 0) return row;
  uintptr_t lowest = reinterpret_cast<uintptr_t>(row.first) + (row.count - 1) * row.stride;
  return {reinterpret_cast<std::byte*>(lowest), row.length, row.count, -row.stride};
}

void download_row(DeviceCopies& copies, Device device, const Cursor::Row& row, std::byte* to,
                  bool pinned) {
  Cursor::Row from = ascending(row);
  copies.start(device,
               {Driver::Way::kToHost, to, from.first, row.length, row.stride == 0 ? 1 : row.count,
                static_cast<int64_t>(row.length), from.stride, pinned});
  if (row.count == 1 || row.stride > 0) return;
  copies.finish();
  if (row.stride < 0) return reverse_runs(to, row);
  for (uint64_t i = 1; i < row.count; ++i) std::copy_n(to, row.length, to + i * row.length);
}

void upload_row(DeviceCopies& copies, Device device, const Cursor::Row& row, std::byte* from,
                bool pinned) {
  if (row.stride < 0) reverse_runs(from, row);
  Cursor::Row to = ascending(row);
  copies.start(device, {Driver::Way::kToDevice, to.first, from, row.length, row.count, to.stride,
                        static_cast<int64_t>(row.length), pinned});
}

void start_staged(DeviceCopies& copies, Driver::Way way, Cursor& cursor, const Staging& staging,
                  uint64_t offset, uint64_t nbytes, const ForeignMemory* source) {
  bool downloads = way == Driver::Way::kToHost;
  for (std::byte *at = staging.data() + offset, *end = at + nbytes; at < end;) {
    Cursor::Stretch stretch = cursor.stretch();
    if (!stretch.span->on_device()) {
      uint64_t step = std::min<uint64_t>(stretch.length, end - at);
      SpanCursor staged(Span::contiguous(at, step));
      copy_on_host(downloads ? staged.cursor() : cursor, downloads ? cursor : staged.cursor(), step,
                   source, Stores::kCached);
      at += step;
      continue;
    }
    Cursor::Row row = cursor.take_row(end - at, UINT64_MAX);
    Device device = stretch.span->device;
    (downloads ? download_row : upload_row)(copies, device, row, at, staging.pinned_for(device));
    at += row.length * row.count;
  }
}

}  // namespace

void start_download(DeviceCopies& copies, Cursor& from, const Staging& to, uint64_t offset,
                    uint64_t nbytes, const ForeignMemory* source) {
  start_staged(copies, Driver::Way::kToHost, from, to, offset, nbytes, source);
}

void start_upload(DeviceCopies& copies, Cursor& to, const Staging& from, uint64_t offset,
                  uint64_t nbytes) {
  start_staged(copies, Driver::Way::kToDevice, to, from, offset, nbytes, kHere);
}

void gather(std::byte* to, Cursor& from, uint64_t nbytes) {
  if (!from.layout().raw() && !from.layout().on_device())
    return from.gather(to, nbytes, Stores::kCached);
  copy(SpanCursor(Span::contiguous(to, nbytes)).cursor(), from, nbytes);
}

void scatter(Cursor& to, const std::byte* from, uint64_t nbytes) {
  if (!to.layout().raw() && !to.layout().on_device())
    return to.scatter(from, nbytes, Stores::kCached);
  copy(to, SpanCursor(Span::contiguous(from, nbytes)).cursor(), nbytes);
}

void erase(Cursor& to, uint64_t nbytes) {
  static std::byte zeros[64 * KiB];
  Axis repeated{nbytes / sizeof zeros + 1, 0};
  copy(to, SpanCursor(Span::strided(zeros, sizeof zeros, {&repeated, 1})).cursor(), nbytes);
}

void copy(Cursor& to, Cursor& from, uint64_t nbytes, const ForeignMemory* source, Stores stores) {
  if (!to.layout().on_device() && !from.layout().on_device())
    return copy_on_host(to, from, nbytes, source, stores);
  std::optional<Staging> staging;
  DeviceCopies copies;
  while (nbytes > 0) {
    auto [route, step] = next_leg(to, from, nbytes);
    if (route == Route::kOnHost) {
      copy_on_host(to, from, step, source, stores);
    } else if (route == Route::kAcross) {
      start_across(copies, to, from, step);
    } else {
      if (!staging) staging.emplace((to.layout().on_device() ? to : from).layout().device());
      start_download(copies, from, *staging, 0, step, source);
      copies.finish();
      start_upload(copies, to, *staging, 0, step);
      copies.finish();
    }
    nbytes -= step;
  }
  copies.finish();
}

}  // namespace ferry

#include "device/copy.hpp"

namespace ferry {
namespace {

enum class Route { kOnHost, kByDriver, kByKernel, kStaged };

// Chooses how the bytes between two spans go. It remembers the last pair, as a batch repeats one.
class Router {
 public:
  Router(DeviceCopies& copies, const ForeignMemory* source) : copies_(copies), source_(source) {}

  Route between(const Span& to, const Span& from) {
    if (std::pair(&to, &from) != last_) {
      route_ = choose(to, from);
      last_ = {&to, &from};
    }
    return route_;
  }

  // How many of the next bytes are staged. A batch of small blocks thus shares one wait.
  uint64_t staged_bytes(Cursor to, Cursor from, uint64_t limit) {
    uint64_t nbytes = 0;
    for (limit = std::min(limit, Staging::kBytes); nbytes < limit;) {
      Cursor::Stretch out = to.stretch(), in = from.stretch();
      if (between(*out.span, *in.span) != Route::kStaged) break;
      uint64_t step = std::min({out.length, in.length, limit - nbytes});
      to.skip(step);
      from.skip(step);
      nbytes += step;
    }
    return nbytes;
  }

 private:
  Route choose(const Span& to, const Span& from) {
    if (!to.on_device() && !from.on_device()) return Route::kOnHost;
    auto suits_kernel = [](const Span& span) {
      return !span.axes.empty() && span.run <= DeviceCopies::kMaxKernelRunBytes;
    };
    if (to.device == from.device && (suits_kernel(to) || suits_kernel(from)) &&
        copies_.can_launch_on(to.device))
      return Route::kByKernel;
    bool few_calls = (!to.has_short_runs() && !from.has_short_runs()) || forms_matrices(to, from);
    return few_calls && driver_reaches(to, from) ? Route::kByDriver : Route::kStaged;
  }

  // Whether the driver copies whole rows of these short runs within one device.
  static bool forms_matrices(const Span& to, const Span& from) {
    if (to.device != from.device) return false;
    uint64_t length = std::min(to.run, from.run);
    auto stride = [&](const Span& span) -> int64_t {
      return span.run == length && !span.axes.empty() ? span.axes.back().stride : length;
    };
    bool runs_nest =
        (to.axes.empty() || to.run == length) && (from.axes.empty() || from.run == length);
    return runs_nest &&
           OnDevice(to.device)->takes_as_matrix(
               {{Driver::Way::kWithin}, to.base, from.base, length, 2, stride(to), stride(from)});
  }

  bool driver_reaches(const Span& to, const Span& from) const {
    if (!to.on_device()) return is_pinned(to, from.device.kind);
    if (!from.on_device()) return source_ == kHere && is_pinned(from, to.device.kind);
    return to.device == from.device || (to.device.kind == from.device.kind &&
                                        OnDevice(to.device)->connect_to(from.device.index));
  }

  DeviceCopies& copies_;
  const ForeignMemory* const source_;
  std::pair<const Span*, const Span*> last_{};
  Route route_ = Route::kOnHost;
};

Driver::Path path_between(const Span& to, const Span& from) {
  if (!to.on_device()) return {Driver::Way::kToHost};
  if (!from.on_device()) return {Driver::Way::kToDevice};
  if (to.device == from.device) return {Driver::Way::kWithin};
  return {.way = Driver::Way::kFromPeer, .peer = from.device.index};
}

// The bytes lie in the current stretch of each cursor.
void add_for_driver(DeviceCopies& copies, Cursor& to, Cursor& from, uint64_t nbytes) {
  const Span &target = *to.stretch().span, &source = *from.stretch().span;
  Device device = target.on_device() ? target.device : source.device;
  Driver::Path path = path_between(target, source);
  while (nbytes > 0) {
    Cursor::Row out = Cursor(to).take_row(nbytes, UINT64_MAX);
    Cursor::Row in = Cursor(from).take_row(nbytes, UINT64_MAX);
    uint64_t length = std::min(out.length, in.length);
    // The side with the longer runs has its first run cut into those of the other.
    for (Cursor::Row* row : {&out, &in}) {
      if (row->length > length)
        *row = {row->first, length, row->length / length, static_cast<int64_t>(length)};
    }
    uint64_t count = std::min(out.count, in.count);
    copies.add(device, {path, out.first, in.first, length, count, out.stride, in.stride});
    to.skip(length * count);
    from.skip(length * count);
    nbytes -= length * count;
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
  copies.add(device, {{Driver::Way::kToHost, !pinned},
                      to,
                      from.first,
                      row.length,
                      row.stride == 0 ? 1 : row.count,
                      static_cast<int64_t>(row.length),
                      from.stride});
  if (row.count == 1 || row.stride > 0) return;
  copies.finish();
  if (row.stride < 0) return reverse_runs(to, row);
  for (uint64_t i = 1; i < row.count; ++i) std::copy_n(to, row.length, to + i * row.length);
}

void upload_row(DeviceCopies& copies, Device device, const Cursor::Row& row, std::byte* from,
                bool pinned) {
  if (row.stride < 0) reverse_runs(from, row);
  Cursor::Row to = ascending(row);
  copies.add(device, {{Driver::Way::kToDevice, !pinned},
                      to.first,
                      from,
                      row.length,
                      row.count,
                      to.stride,
                      static_cast<int64_t>(row.length)});
}

void start_staged(DeviceCopies& copies, Driver::Way way, Cursor& cursor, const Staging& staging,
                  uint64_t offset, uint64_t nbytes, const ForeignMemory* source) {
  bool downloads = way == Driver::Way::kToHost;
  for (std::byte *at = staging.data() + offset, *end = at + nbytes; at < end;) {
    Cursor::Stretch stretch = cursor.stretch();
    Device device = stretch.span->device;
    if (stretch.span->on_device() &&
        !(stretch.span->has_short_runs() && staging.pinned_for(device) &&
          copies.can_launch_on(device))) {
      Cursor::Row row = cursor.take_row(end - at, UINT64_MAX);
      (downloads ? download_row : upload_row)(copies, device, row, at, staging.pinned_for(device));
      at += row.length * row.count;
      continue;
    }
    uint64_t step = std::min<uint64_t>(stretch.length, end - at);
    SpanCursor staged(Span::contiguous(at, step));
    Cursor &to = downloads ? staged.cursor() : cursor, &from = downloads ? cursor : staged.cursor();
    if (stretch.span->on_device()) {
      copies.add_strided(device, to, from, step);
    } else {
      copy_on_host(to, from, step, source, Stores::kCached);
    }
    at += step;
  }
  copies.flush();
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

void copy(Cursor& to, Cursor& from, uint64_t nbytes, const ForeignMemory* source, Stores stores,
          Kernels kernels) {
  if (!to.layout().on_device() && !from.layout().on_device())
    return copy_on_host(to, from, nbytes, source, stores);
  std::optional<Staging> staging;
  DeviceCopies copies(kernels);
  Router router(copies, source);
  while (nbytes > 0) {
    Cursor::Stretch out = to.stretch(), in = from.stretch();
    Route route = router.between(*out.span, *in.span);
    uint64_t step = std::min({out.length, in.length, nbytes});
    if (route == Route::kOnHost) {
      copy_on_host(to, from, step, source, stores);
    } else if (route == Route::kByDriver && out.span->axes.empty() && in.span->axes.empty()) {
      // The blocks of a cache come this way, thousands at a time.
      copies.add((out.span->on_device() ? out : in).span->device,
                 {path_between(*out.span, *in.span), out.span->base + out.offset,
                  in.span->base + in.offset, step});
      to.skip(step);
      from.skip(step);
    } else if (route == Route::kByDriver) {
      add_for_driver(copies, to, from, step);
    } else if (route == Route::kByKernel) {
      copies.add_strided(out.span->device, to, from, step);
    } else {
      step = router.staged_bytes(to, from, nbytes);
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

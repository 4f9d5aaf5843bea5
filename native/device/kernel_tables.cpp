#include "device/kernel_tables.hpp"

#include <bit>
#include <map>

#include "base/log.hpp"
#include "base/unique_fd.hpp"
#include "device/blocking_calls.hpp"
#include "device/driver.hpp"

namespace ferry {
namespace {

constexpr Duration kKernelLoadTime = std::chrono::seconds(1);

struct KernelLoads {
  struct Load {
    std::shared_ptr<Operation> ended;
    Instant awaited_until;
  };

  std::mutex mutex;
  std::map<Device, Load> by_device;
};

void load_kernels(Device device) {
  Status status = attempt([&] { OnDevice(device)->load_kernels(); });
  if (status.ok()) return;
  log(Level::kWarning, "strided copies on " + name_of(device) + " will be slow: " + status.cause);
  throw Error(std::move(status));
}

// Has a bit set wherever some address or boundary of the stretch has one.
uint64_t alignment_bits(const Cursor::Stretch& stretch) {
  uint64_t bits = reinterpret_cast<uintptr_t>(stretch.span->base) | stretch.offset;
  for (const Axis& axis : stretch.span->axes) bits |= stretch.span->run | axis.stride;
  return bits;
}

kernels::Dimension dimension_for(const Axis& axis) {
  uint32_t shift = std::bit_width(axis.count - 1);
  uint64_t multiplier = (((uint64_t{1} << shift) - axis.count) << 32) / axis.count + 1;
  return {static_cast<uint32_t>(axis.count), static_cast<uint32_t>(multiplier), shift, axis.stride};
}

// Lowers `count` to the units that the side can describe.
kernels::Side side_for(const Cursor::Stretch& stretch, uint32_t unit_bytes, uint64_t& count) {
  const Span& span = *stretch.span;
  // Level 0 is the units of a run, and the span's axes follow from the innermost.
  auto axis_at = [&](size_t level) {
    return level == 0 ? Axis{span.run / unit_bytes, unit_bytes} : span.axes.rbegin()[level - 1];
  };
  kernels::Side side{.base = reinterpret_cast<uintptr_t>(span.base)};
  size_t level = 0;
  uint64_t inner_units = 1;
  for (; level < span.axes.size() && side.rank < kernels::kMaxInnerDimensions; ++level) {
    Axis axis = axis_at(level);
    if (axis.count > kernels::kMaxUnits / inner_units) break;
    if (axis.count > 1) side.inner[side.rank++] = dimension_for(axis);
    inner_units *= axis.count;
  }

  // The kernel walks along one more axis. The place on all the outer axes goes into the base.
  uint64_t index = stretch.offset / unit_bytes;
  side.first = index % inner_units;
  index /= inner_units;
  Axis outer = axis_at(level);
  side.outer_stride = outer.stride;
  count = std::min(count, (outer.count - index % outer.count) * inner_units - side.first);
  for (; level <= span.axes.size(); ++level) {
    Axis axis = axis_at(level);
    side.base += index % axis.count * axis.stride;
    index /= axis.count;
  }
  return side;
}

}  // namespace

bool kernels_loaded(Device device) {
  if (!Driver::of(device.kind).has_kernels()) return false;
  KernelLoads& loads = per_process<KernelLoads>();
  std::unique_lock lock(loads.mutex);
  KernelLoads::Load& load = loads.by_device[device];
  if (!load.ended) {
    load = {start_blocking_call(device, [device] { load_kernels(device); }),
            now() + kKernelLoadTime};
  }
  lock.unlock();
  return load.ended->wait_until(load.awaited_until) && load.ended->outcome().ok();
}

kernels::Strided take_strided(Cursor& to, Cursor& from, uint64_t limit) {
  Cursor::Stretch out = to.stretch(), in = from.stretch();
  uint64_t nbytes = std::min({limit, out.length, in.length});
  kernels::Strided copy{};
  copy.unit_bytes = kernels::unit_dividing(alignment_bits(out) | alignment_bits(in) | nbytes);
  uint64_t count = std::min<uint64_t>(nbytes / copy.unit_bytes, kernels::kMaxUnits);
  copy.to = side_for(out, copy.unit_bytes, count);
  copy.from = side_for(in, copy.unit_bytes, count);
  copy.count = count;
  to.skip(count * copy.unit_bytes);
  from.skip(count * copy.unit_bytes);
  return copy;
}

kernels::Converted take_converted(Cursor& to, Cursor& from, uint64_t limit, const Cast& cast) {
  Cursor::Stretch out = to.stretch(), in = from.stretch();
  if (out.span->run % cast.to_itemsize != 0 || in.span->run % cast.from_itemsize != 0)
    throw Error(Code::kInvalid, "an element of a cast is split between two runs");
  uint64_t count = std::min<uint64_t>(
      {limit, out.length / cast.to_itemsize, in.length / cast.from_itemsize, kernels::kMaxUnits});
  kernels::Converted entry{.to_type = cast.to_type, .from_type = cast.from_type};
  entry.to = side_for(out, cast.to_itemsize, count);
  entry.from = side_for(in, cast.from_itemsize, count);
  entry.count = count;
  to.skip(count * cast.to_itemsize);
  from.skip(count * cast.from_itemsize);
  return entry;
}

}  // namespace ferry

#include "device/cast_copy.hpp"

#include <map>

#include "device/parallel_copy.hpp"

namespace ferry {
namespace {

class CastJob final : public Job {
 public:
  CastJob(const Layout& to, const Layout& from, Cast cast)
      : to_(to),
        from_(from),
        cast_(cast),
        count_(from.nbytes() / cast.from_itemsize),
        pieces_((count_ + kPieceItems - 1) / kPieceItems) {}

  uint64_t pieces() const { return pieces_; }

  bool step() override {
    uint64_t piece = next_++;
    if (piece >= pieces_) return false;
    uint64_t first = piece * kPieceItems;
    Status status = attempt([&] { convert(first, std::min(kPieceItems, count_ - first)); });
    std::lock_guard lock(mutex_);
    if (outcome_.ok()) outcome_ = std::move(status);
    if (++finished_ == pieces_) ended_.notify_all();
    return true;
  }

  Status wait() {
    std::unique_lock lock(mutex_);
    ended_.wait(lock, [this] { return finished_ == pieces_; });
    return outcome_;
  }

 private:
  static constexpr uint64_t kPieceItems = 512 * KiB;
  // On the host, the converted bytes are still in the core's cache when they are stored.
  static constexpr uint64_t kHostStepItems = 4 * KiB;

  void convert(uint64_t first, uint64_t count) const {
    Extent in_range{first * cast_.from_itemsize, count * cast_.from_itemsize};
    Extent out_range{first * cast_.to_itemsize, count * cast_.to_itemsize};
    Cursor in(from_, {&in_range, 1}), out(to_, {&out_range, 1});
    bool plain_in = !from_.raw() && !from_.on_device(), plain_out = !to_.raw() && !to_.on_device();
    uint64_t most = std::min(count, plain_in && plain_out ? kHostStepItems : kPieceItems);
    auto gathered = std::make_unique_for_overwrite<std::byte[]>(most * cast_.from_itemsize);
    auto converted = std::make_unique_for_overwrite<std::byte[]>(most * cast_.to_itemsize);
    Stores stores = ParallelCopy::stores_for(to_.nbytes());
    for (uint64_t step; count > 0; count -= step) {
      step = std::min(count, most);
      uint64_t nbytes = step * cast_.from_itemsize;
      const std::byte* items = gathered.get();
      if (plain_in && Cursor(in).take_run(nbytes).iov_len == nbytes) {
        items = static_cast<const std::byte*>(in.take_run(nbytes).iov_base);
      } else {
        gather(gathered.get(), in, nbytes);
      }
      cast_.convert(converted.get(), items, step);
      nbytes = step * cast_.to_itemsize;
      plain_out ? out.scatter(converted.get(), nbytes, stores)
                : scatter(out, converted.get(), nbytes);
    }
    finish_streaming();
  }

  // The layouts last only until `wait` returns, and a worker may call `step` later.
  const Layout &to_, &from_;
  const Cast cast_;
  const uint64_t count_, pieces_;
  std::atomic<uint64_t> next_{0};
  std::mutex mutex_;
  std::condition_variable ended_;
  uint64_t finished_ = 0;
  Status outcome_;
};

Status cast_on_host(const Layout& to, const Layout& from, Cast cast, Workers& workers) {
  auto job = std::make_shared<CastJob>(to, from, cast);
  uint64_t threads = std::min<uint64_t>(job->pieces(), workers.width());
  if (threads > 1) workers.submit(job, threads - 1);
  while (job->step()) {
  }
  return job->wait();
}

void copy_range(const Layout& to, const Layout& from, Plan::Block block, Workers& workers) {
  Plan plan;
  plan.add(block);
  Gate open;
  require(ParallelCopy::run({.to = &to,
                             .from = std::make_shared<CopySource>(from),
                             .plan = &plan,
                             .stores = Stores::kCached,
                             .gate = &open,
                             .check_source = [] { return Status(); }},
                            workers));
}

// One side at least is all on the device. The other, unless it is too, passes through a buffer
// there.
void cast_by_kernel(Device device, const Layout& to, const Layout& from, Cast cast,
                    Workers& workers) {
  bool stages_to = to.device() != device, stages_from = from.device() != device;
  uint64_t total = from.nbytes() / cast.from_itemsize, most = total;
  std::optional<DeviceStaging> staging;
  Layout staged;
  if (stages_to || stages_from) {
    staged.append(staging.emplace(device).span());
    most = DeviceStaging::kBytes / (stages_to ? cast.to_itemsize : cast.from_itemsize);
  }
  for (uint64_t first = 0, count; first < total; first += count) {
    count = std::min(most, total - first);
    Extent in{first * cast.from_itemsize, count * cast.from_itemsize};
    Extent out{first * cast.to_itemsize, count * cast.to_itemsize};
    if (stages_from) copy_range(staged, from, {std::exchange(in.offset, 0), 0, in.length}, workers);
    Extent written{stages_to ? 0 : out.offset, out.length};
    Cursor source(stages_from ? staged : from, {&in, 1});
    Cursor target(stages_to ? staged : to, {&written, 1});
    DeviceCopies copies(Kernels::kAllow);
    copies.add_cast(device, target, source, count, cast);
    copies.finish();
    if (stages_to) copy_range(to, staged, {0, out.offset, out.length}, workers);
  }
}

struct CastSides {
  Layout to, from;
};

// Sorts the elements by the devices of their two sides.
std::map<std::pair<Device, Device>, CastSides> by_devices(const Layout& to, const Layout& from,
                                                          Cast cast) {
  std::map<std::pair<Device, Device>, CastSides> groups;
  auto move_over = [](Cursor& cursor, Layout& layout, uint64_t nbytes) {
    for (uint64_t end = layout.nbytes() + nbytes; layout.nbytes() < end;)
      layout.append(cursor.take_span(end - layout.nbytes()));
  };
  Extent all_of_to{0, to.nbytes()}, all_of_from{0, from.nbytes()};
  Cursor target(to, {&all_of_to, 1}), source(from, {&all_of_from, 1});
  for (uint64_t left = from.nbytes() / cast.from_itemsize, count; left > 0; left -= count) {
    Cursor::Stretch out = target.stretch(), in = source.stretch();
    count = std::min(out.length / cast.to_itemsize, in.length / cast.from_itemsize);
    if (count == 0) throw Error(Code::kInvalid, "an element of a cast is split between two arrays");
    CastSides& group = groups[{out.span->device, in.span->device}];
    move_over(target, group.to, count * cast.to_itemsize);
    move_over(source, group.from, count * cast.from_itemsize);
  }
  return groups;
}

}  // namespace

Status cast_copy(const Layout& to, const Layout& from, Cast cast, Workers& workers) {
  if (!to.on_device() && !from.on_device()) return cast_on_host(to, from, cast, workers);
  return attempt([&] {
    for (const auto& [devices, group] : by_devices(to, from, cast)) {
      Device device = group.to.on_device() ? devices.first : devices.second;
      if (device.kind != Device::kHost && DeviceCopies(Kernels::kAllow).can_launch_on(device)) {
        cast_by_kernel(device, group.to, group.from, cast, workers);
      } else {
        require(cast_on_host(group.to, group.from, cast, workers));
      }
    }
  });
}

}  // namespace ferry

#include "device/cast_copy.hpp"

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

}  // namespace

Status cast_copy(const Layout& to, const Layout& from, Cast cast, Workers& workers) {
  auto job = std::make_shared<CastJob>(to, from, cast);
  uint64_t threads = std::min<uint64_t>(job->pieces(), workers.width());
  if (threads > 1) workers.submit(job, threads - 1);
  while (job->step()) {
  }
  return job->wait();
}

}  // namespace ferry

#include "memory/layout.hpp"

#include <algorithm>
#include <cstdlib>

#include "memory/plan.hpp"

namespace ferry {

constexpr uint64_t kMaxBytes = uint64_t{1} << 62;

Span Span::contiguous(const void* base, uint64_t nbytes, Device device) {
  Span span;
  span.base = static_cast<std::byte*>(const_cast<void*>(base));
  span.device = device;
  span.nbytes = span.run = nbytes;
  return span;
}

Span Span::strided(void* base, uint64_t itemsize, std::span<const Axis> dimensions) {
  Span span = contiguous(base, itemsize);
  for (auto axis = dimensions.rbegin(); axis != dimensions.rend(); ++axis) {
    if (axis->count == 0) return contiguous(base, 0);
    if (axis->count == 1) continue;
    if (__builtin_mul_overflow(span.nbytes, axis->count, &span.nbytes)) {
      throw Error(Code::kInvalid, "an array is too large");
    }
    auto stride = static_cast<uint64_t>(axis->stride);
    if (span.axes.empty() && stride == span.run) {
      span.run = span.nbytes;
    } else if (!span.axes.empty() && stride == span.axes.back().stride * span.axes.back().count) {
      span.axes.back().count *= axis->count;
    } else {
      span.axes.push_back(*axis);
    }
  }
  std::ranges::reverse(span.axes);
  return span;
}

std::pair<uintptr_t, uintptr_t> Span::reach() const {
  auto low = reinterpret_cast<uintptr_t>(base);
  uintptr_t high = low + run;
  for (const Axis& axis : axes) (axis.stride < 0 ? low : high) += (axis.count - 1) * axis.stride;
  return {low, high};
}

bool Span::may_overlap_itself() const {
  if (axes.empty()) return false;
  std::vector<Axis> sorted = axes;
  std::ranges::sort(sorted, {}, [](const Axis& axis) { return std::abs(axis.stride); });
  uint64_t covered = run;
  for (const Axis& axis : sorted) {
    auto step = static_cast<uint64_t>(std::abs(axis.stride));
    if (step < covered) return true;
    covered += step * (axis.count - 1);
  }
  return false;
}

void Layout::append(Span span) {
  if (span.nbytes == 0) return;
  if (span.nbytes > kMaxBytes - nbytes_) throw Error(Code::kInvalid, "the buffers are too large");
  if (parts_.size() == kMaxSpans) {
    throw Error(Code::kInvalid, "a list holds at most " + std::to_string(kMaxSpans) + " buffers");
  }
  raw_ |= span.raw;
  has_short_runs_ |= span.has_short_runs();
  typed_ |= span.dtype != nullptr;
  dtype_ = parts_.empty() || dtype_ == span.dtype ? span.dtype : nullptr;
  writes_tensors_ |= span.moved != nullptr;
  if (span.on_device()) device_bytes_ += span.nbytes;
  if (span.on_device()) device_ = span.device;
  uint64_t start = std::exchange(nbytes_, nbytes_ + span.nbytes);
  parts_.push_back({std::move(span), start});
}

size_t Layout::index_at(uint64_t offset) const {
  return std::ranges::upper_bound(parts_, offset, {}, &Part::start) - parts_.begin() - 1;
}

Status storage_moved() {
  return {Code::kInvalid,
          "torch moved the tensor's storage while it was in use, as resize_(), "
          "share_memory_() and a multiprocessing queue do: do that before or after the transfer"};
}

Status type_mismatch(const char* what, const std::string& theirs, const std::string& ours) {
  return {Code::kInvalid, std::string("the ") + what + " holds " + theirs + " and the buffer " +
                              ours + ": convert the buffer, or view it as uint8 to move its bytes"};
}

void Layout::note_written(Extent range) const {
  if (!writes_tensors_ || range.length == 0) return;
  for (size_t i = index_at(range.offset); i < size() && start_of(i) < range.offset + range.length;
       ++i) {
    if (std::atomic<uint32_t>* version = parts_[i].span.version) ++*version;
  }
}

Status Layout::check_in_place() const {
  auto moved = [](const Part& part) { return part.span.moved && *part.span.moved; };
  return writes_tensors_ && std::ranges::any_of(parts_, moved) ? storage_moved() : Status{};
}

void Layout::require_disjoint() const {
  for (const Part& part : parts_) {
    if (part.span.may_overlap_itself()) {
      throw Error(Code::kInvalid, "the destination overlaps itself, as a broadcast array does");
    }
  }
  if (parts_.size() < 2) return;
  std::vector<std::pair<uintptr_t, uintptr_t>> reaches;
  for (const Part& part : parts_) reaches.push_back(part.span.reach());
  std::ranges::sort(reaches);
  auto meet = [](const auto& lower, const auto& higher) { return higher.first < lower.second; };
  if (std::ranges::adjacent_find(reaches, meet) == reaches.end()) return;

  // Strided arrays may interleave, as the keys and values of one cache do.
  Plan runs;
  Extent whole{0, nbytes_};
  for (Cursor cursor(*this, {&whole, 1}); runs.nbytes() < nbytes_;) {
    iovec run = cursor.take_run(nbytes_);
    runs.add({runs.nbytes(), reinterpret_cast<uintptr_t>(run.iov_base) - reaches.front().first,
              run.iov_len});
  }
  if (runs.find_overlap()) throw Error(Code::kInvalid, "two buffers of the destination overlap");
}

}  // namespace ferry

#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/status.hpp"

namespace ferry {

inline constexpr uint64_t KiB = 1024;
inline constexpr uint64_t MiB = 1024 * KiB;

struct Device {
  // DLPack's numbers.
  enum Kind : int32_t { kHost = 1, kCuda = 2, kNpu = 12 };

  Kind kind = kHost;
  int32_t index = 0;

  auto operator<=>(const Device&) const = default;
};

struct Axis {
  uint64_t count;
  int64_t stride;
};

// The bytes of one array in C order: equal runs of adjacent bytes, placed by `axes`.
struct Span {
  std::byte* base = nullptr;
  uint64_t nbytes = 0;
  uint64_t run = 0;
  std::vector<Axis> axes;  // Outermost first; none if the span is one run.
  Device device;
  // A bare address or a mapped file, whose pages may be gone: only the kernel may touch it.
  bool raw = false;
  const std::string* dtype = nullptr;  // The name of its element type. Null for plain bytes.
  // `moved` and `version` are set for a torch tensor that is written to: whether torch has moved
  // its storage elsewhere, and the counter by which autograd notices changes.
  const std::atomic<bool>* moved = nullptr;
  std::atomic<uint32_t>* version = nullptr;

  static Span contiguous(const void* base, uint64_t nbytes, Device device = {});
  // Strides are in bytes.
  static Span strided(void* base, uint64_t itemsize, std::span<const Axis> dimensions);

  bool on_device() const { return device.kind != Device::kHost; }
  // True if the runs are so short that packing them beats moving them one by one.
  bool has_short_runs() const { return !axes.empty() && run < 1 * KiB; }
  // The lowest address touched and the one past the highest.
  std::pair<uintptr_t, uintptr_t> reach() const;
  // May be true of exotic interleavings that do not overlap; never false of one that does.
  bool may_overlap_itself() const;
};

// A range of a layout's bytes.
struct Extent {
  uint64_t offset;
  uint64_t length;
};

Status storage_moved();
// `what` holds elements of the type `theirs`, and the caller's buffer of the type `ours`.
Status type_mismatch(const char* what, const std::string& theirs, const std::string& ours);

// Spans laid end to end. It describes memory and keeps none alive.
class Layout {
 public:
  static constexpr size_t kMaxSpans = 1 << 20;

  void reserve(size_t count) { parts_.reserve(std::min(count, kMaxSpans)); }
  void append(Span span);

  uint64_t nbytes() const { return nbytes_; }
  size_t size() const { return parts_.size(); }
  const Span& operator[](size_t index) const { return parts_[index].span; }
  uint64_t start_of(size_t index) const { return parts_[index].start; }
  size_t index_at(uint64_t offset) const;

  bool raw() const { return raw_; }
  // `has_short_runs` and `on_device` are true if they hold for at least one span.
  bool has_short_runs() const { return has_short_runs_; }
  bool on_device() const { return device_.kind != Device::kHost; }
  bool all_on_device() const { return on_device() && device_bytes_ == nbytes_; }
  uint64_t device_bytes() const { return device_bytes_; }
  // The device of the last span that is in device memory.
  Device device() const { return device_; }

  // The element type of all its spans. Null if they are bytes or differ.
  const std::string* dtype() const { return dtype_; }
  // True if at least one span has an element type.
  bool typed() const { return typed_; }

  // Tells autograd that these bytes change.
  void note_written(Extent range) const;
  // Fails if writes to the layout have gone into a block that its tensor no longer uses.
  Status check_in_place() const;
  // Throws if two offsets name one byte.
  void require_disjoint() const;

 private:
  struct Part {
    Span span;
    uint64_t start;
  };

  std::vector<Part> parts_;
  uint64_t nbytes_ = 0;
  uint64_t device_bytes_ = 0;
  bool raw_ = false;
  bool has_short_runs_ = false;
  bool typed_ = false;
  bool writes_tensors_ = false;
  const std::string* dtype_ = nullptr;
  Device device_;
};

}  // namespace ferry

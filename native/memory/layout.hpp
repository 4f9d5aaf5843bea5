#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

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
  bool raw = false;  // A bare address that may be unmapped: only the kernel may touch it.

  static Span contiguous(const void* base, uint64_t nbytes, Device device = {});
  // Strides are in bytes.
  static Span strided(void* base, uint64_t itemsize, std::span<const Axis> dimensions);

  bool on_device() const { return device.kind != Device::kHost; }
  // Its runs are so short that packing them beats moving them one by one.
  bool fine() const { return !axes.empty() && run < 1 * KiB; }
  // The lowest address touched and the one past the highest.
  std::pair<uintptr_t, uintptr_t> reach() const;
  // May be true of exotic interleavings that do not overlap; never false of one that does.
  bool may_overlap_itself() const;
};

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
  // These two are true if they are of any span.
  bool fine() const { return fine_; }
  bool on_device() const { return device_.kind != Device::kHost; }
  bool all_on_device() const { return on_device() && !on_host_; }
  // Of the last span that is on one.
  Device device() const { return device_; }

  // Throws if two offsets name one byte.
  void require_disjoint() const;

 private:
  struct Part {
    Span span;
    uint64_t start;
  };

  std::vector<Part> parts_;
  uint64_t nbytes_ = 0;
  bool raw_ = false;
  bool fine_ = false;
  bool on_host_ = false;
  Device device_;
};

}  // namespace ferry

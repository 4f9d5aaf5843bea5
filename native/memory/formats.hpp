#pragma once

// How each element type is widened for arithmetic and narrowed again. All of it is free of
// branches, so that loops over it vectorise on any processor, and give the same bits on each.

#include <bit>
#include <cstdint>
#include <limits>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define FERRY_WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define FERRY_WIDEST_VECTORS
#endif

namespace ferry::formats {

template <class T>
struct Integer {
  using Stored = T;
  using Wide = T;
  static Wide widen(Stored value) { return value; }
  static Stored narrow(Wide value) { return value; }
};

struct Bool {
  using Stored = uint8_t;
  using Wide = uint8_t;
  static Wide widen(Stored value) { return value != 0; }
  static Stored narrow(Wide value) { return value; }
};

// Every NaN comes out as the same one: processors differ in which payload they pass on.
template <class T>
struct Float {
  using Stored = T;
  using Wide = T;
  static Wide widen(Stored value) { return value; }
  static Stored narrow(Wide value) {
    return value != value ? std::numeric_limits<T>::quiet_NaN() : value;
  }
};

inline uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
inline float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

// Selects with masks, since the compiler will not compute a float that a condition might skip.
inline uint32_t select(bool condition, uint32_t yes, uint32_t no) {
  uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

// Drops the low bits, rounding to nearest and ties to even.
inline uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;
  static Wide widen(Stored value) { return float_of(static_cast<uint32_t>(value) << 16); }
  static Stored narrow(Wide value) {
    return select(value != value, 0x7fc0, round_off(bits_of(value), 16));
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Wide = float;

  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static Wide widen(Stored value) {
    int32_t size = value & 0x7fff;
    uint32_t normal = (size << 13) + select(size >= 0x7c00, 2 * kRebias, kRebias);
    uint32_t subnormal = bits_of(static_cast<float>(size) * 0x1p-24f);
    return float_of(select(size < 0x400, subnormal, normal) | (value & 0x8000u) << 16);
  }

  static Stored narrow(Wide value) {
    int32_t size = bits_of(value) & 0x7fffffff;
    uint32_t normal = select(size >= 0x47800000, 0x7c00, round_off(size - kRebias, 13));
    // Next to 0.5, floats are as far apart as subnormal halves, so the addition does the rounding.
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t sign = (bits_of(value) >> 16) & 0x8000;
    return select(size > 0x7f800000, 0x7e00, select(size < 0x38800000, subnormal, normal) | sign);
  }
};

// It has no infinity. What is too large becomes the largest value, as in torch 2.13.
struct Float8E4M3 {
  using Stored = uint8_t;
  using Wide = float;

  static constexpr uint32_t kRebias = (127 - 7) << 23;

  static Wide widen(Stored value) {
    int32_t size = value & 0x7f;
    uint32_t normal = select(size == 0x7f, 0x7ff00000, (size << 20) + kRebias);
    uint32_t subnormal = bits_of(static_cast<float>(size) * 0x1p-9f);
    return float_of(select(size < 8, subnormal, normal) | (value & 0x80u) << 24);
  }

  static Stored narrow(Wide value) {
    int32_t size = bits_of(value) & 0x7fffffff;
    uint32_t normal = select(size >= 0x43e00000, 0x7e, round_off(size - kRebias, 20));
    uint32_t subnormal = bits_of(float_of(size) + 0x1p14f) - bits_of(0x1p14f);
    uint32_t sign = (bits_of(value) >> 24) & 0x80;
    return select(size > 0x7f800000, 0x7f, select(size < 0x3c800000, subnormal, normal)) | sign;
  }
};

// The upper byte of a `Float16`.
struct Float8E5M2 {
  using Stored = uint8_t;
  using Wide = float;

  static Wide widen(Stored value) { return Float16::widen(value << 8); }

  static Stored narrow(Wide value) {
    int32_t size = bits_of(value) & 0x7fffffff;
    uint32_t normal = select(size >= 0x47800000, 0x7c, round_off(size - Float16::kRebias, 21));
    uint32_t subnormal = bits_of(float_of(size) + 0x1p7f) - bits_of(0x1p7f);
    uint32_t sign = (bits_of(value) >> 24) & 0x80;
    return select(size > 0x7f800000, 0x7f, select(size < 0x38800000, subnormal, normal)) | sign;
  }
};

template <class... Each>
struct List {};

// In the order of `Cast::kTypes`. The cast kernel is compiled from this file too.
using CastFormats = List<Float<double>, Float<float>, Float16, BFloat16, Float8E4M3, Float8E5M2>;

}  // namespace ferry::formats

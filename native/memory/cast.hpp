#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace ferry {

// A conversion between two float types, which rounds as torch does.
struct Cast {
  static constexpr std::array kTypes{"float64",  "float32",       "float16",
                                     "bfloat16", "float8_e4m3fn", "float8_e5m2"};

  // The arguments index `kTypes`.
  static Cast between(size_t from, size_t to);

  // Neither buffer needs to be aligned.
  void (*convert)(std::byte* to, const std::byte* from, size_t count);
  uint64_t from_itemsize;
  uint64_t to_itemsize;
  uint16_t from_type, to_type;
};

}  // namespace ferry

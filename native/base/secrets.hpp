#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace ferry {

using Token = std::array<uint8_t, 16>;
using Digest = std::array<uint8_t, 32>;

Token random_token();

// Compares in constant time, wherever the inputs differ.
template <size_t N>
bool same_secret(const std::array<uint8_t, N>& a, const std::array<uint8_t, N>& b) {
  volatile uint8_t difference = 0;
  for (size_t i = 0; i < N; ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

}  // namespace ferry

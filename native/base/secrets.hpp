#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ferry {

using Token = std::array<uint8_t, 16>;
using Digest = std::array<uint8_t, 32>;

Token random_token();

// HMAC-SHA-256. The handshake runs without the GIL, so it cannot use Python's, and linking OpenSSL
// would tie the wheel to one of its versions.
Digest hmac(std::string_view key, std::string_view message);

// Compares in constant time, wherever the inputs differ.
template <size_t N>
bool same_secret(const std::array<uint8_t, N>& a, const std::array<uint8_t, N>& b) {
  volatile uint8_t difference = 0;
  for (size_t i = 0; i < N; ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

}  // namespace ferry

#include "memory/streaming_copy.hpp"

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ferry {

#if defined(__x86_64__)
namespace {

constexpr size_t kLine = 64;
// Below this the partial lines at both ends cost more than streaming saves.
constexpr size_t kMinBytes = 1024;

[[gnu::target("avx512f")]] void stream_avx512(std::byte* to, const std::byte* from, size_t nbytes) {
  for (size_t at = 0; at < nbytes; at += kLine) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
  }
}

[[gnu::target("avx")]] void stream_avx(std::byte* to, const std::byte* from, size_t nbytes) {
  for (size_t at = 0; at < nbytes; at += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at)));
  }
}

}  // namespace

void streaming_copy(std::byte* to, const std::byte* from, size_t nbytes) {
  if (nbytes < kMinBytes || !__builtin_cpu_supports("avx")) {
    std::memmove(to, from, nbytes);
    return;
  }
  size_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
  size_t body = (nbytes - head) / kLine * kLine;
  std::memmove(to, from, head);
  (__builtin_cpu_supports("avx512f") ? stream_avx512 : stream_avx)(to + head, from + head, body);
  std::memmove(to + head + body, from + head + body, nbytes - head - body);
}

void finish_streaming() { _mm_sfence(); }

#else

void streaming_copy(std::byte* to, const std::byte* from, size_t nbytes) {
  std::memmove(to, from, nbytes);
}

void finish_streaming() {}

#endif

}  // namespace ferry

#include "memory/streaming_copy.hpp"

#include <algorithm>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ferry {
namespace {

constexpr size_t kGuardedBytes = 256;

bool copy_in_steps(std::byte* to, const std::byte* from, size_t nbytes, SourceGuard guard) {
  std::byte held[4 * kGuardedBytes];
  for (size_t at = 0, step; at < nbytes; at += step) {
    step = std::min(sizeof held, nbytes - at);
    std::memcpy(held, from + at, step);
    if (!guard.holds()) return false;
    std::memcpy(to + at, held, step);
  }
  return true;
}

}  // namespace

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

// The bytes wait in registers for the guard.
[[gnu::target("avx")]] bool guarded_avx(std::byte* to, const std::byte* from, size_t nbytes,
                                        SourceGuard guard, bool streaming) {
  constexpr int kCount = kGuardedBytes / sizeof(__m256i);
  for (size_t at = 0; at < nbytes; at += kGuardedBytes) {
    __m256i held[kCount];
    auto* out = reinterpret_cast<__m256i*>(to + at);
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i)
      held[i] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at) + i);
    if (!guard.holds()) return false;
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i)
      streaming ? _mm256_stream_si256(out + i, held[i]) : _mm256_store_si256(out + i, held[i]);
  }
  return true;
}

}  // namespace

bool copy_while(std::byte* to, const std::byte* from, size_t nbytes, SourceGuard guard,
                bool streaming) {
  if (nbytes < kMinBytes || !__builtin_cpu_supports("avx"))
    return copy_in_steps(to, from, nbytes, guard);
  size_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
  size_t tail = head + (nbytes - head) / kGuardedBytes * kGuardedBytes;
  return copy_in_steps(to, from, head, guard) &&
         guarded_avx(to + head, from + head, tail - head, guard, streaming) &&
         copy_in_steps(to + tail, from + tail, nbytes - tail, guard);
}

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

bool copy_while(std::byte* to, const std::byte* from, size_t nbytes, SourceGuard guard, bool) {
  return copy_in_steps(to, from, nbytes, guard);
}

void finish_streaming() {}

#endif

}  // namespace ferry

#include "collectives/reduce.hpp"

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <type_traits>

#include "base/status.hpp"
#include "memory/formats.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ferry {
namespace {

using Kernel = void (*)(std::byte*, Reduction::Sources, size_t);

// Integers wrap around, which C++ promises for unsigned ones only.
template <class T>
auto wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<decltype(+value)>>(value);
  } else {
    return value;
  }
}

constexpr auto kSum = [](auto a, auto b) { return wrapping(a) + wrapping(b); };
constexpr auto kProduct = [](auto a, auto b) { return wrapping(a) * wrapping(b); };
// A NaN on either side wins.
constexpr auto kMin = [](auto a, auto b) { return (b < a) | (b != b) ? b : a; };
constexpr auto kMax = [](auto a, auto b) { return (b > a) | (b != b) ? b : a; };
constexpr auto kAnd = [](auto a, auto b) { return a & b; };
constexpr auto kOr = [](auto a, auto b) { return a | b; };
constexpr auto kXor = [](auto a, auto b) { return a ^ b; };

// Blocks are short, so that the processor fetches from all the sources at once.
constexpr size_t kBlockBytes = 1024;

// These fast paths convert the leading elements faster than `Format` can, if there is a way, and
// return how many they converted.
template <class Format>
size_t widen_some(typename Format::Wide*, const std::byte*, size_t) {
  return 0;
}

template <class Format>
size_t narrow_some(std::byte*, const typename Format::Wide*, size_t) {
  return 0;
}

#if defined(__x86_64__)
__attribute__((target("avx,f16c"))) void widen_eights(float* to, const std::byte* from,
                                                      size_t count) {
  for (size_t i = 0; i < count; i += 8) {
    __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * i));
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
  }
}

__attribute__((target("avx,f16c"))) void narrow_eights(std::byte* to, const float* from,
                                                       size_t count) {
  const __m256 nan = _mm256_set1_ps(std::numeric_limits<float>::quiet_NaN());
  for (size_t i = 0; i < count; i += 8) {
    __m256 values = _mm256_loadu_ps(from + i), odd = _mm256_cmp_ps(values, values, _CMP_UNORD_Q);
    values = _mm256_or_ps(_mm256_andnot_ps(odd, values), _mm256_and_ps(odd, nan));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 2 * i),
                     _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
}

template <>
size_t widen_some<formats::Float16>(float* to, const std::byte* from, size_t count) {
  count = __builtin_cpu_supports("f16c") ? count / 8 * 8 : 0;
  if (count > 0) widen_eights(to, from, count);
  return count;
}

template <>
size_t narrow_some<formats::Float16>(std::byte* to, const float* from, size_t count) {
  count = __builtin_cpu_supports("f16c") ? count / 8 * 8 : 0;
  if (count > 0) narrow_eights(to, from, count);
  return count;
}
#endif

template <class Format>
typename Format::Wide load(const std::byte* array, size_t index) {
  typename Format::Stored value;
  std::memcpy(&value, array + index * sizeof value, sizeof value);
  return Format::widen(value);
}

template <class Format, auto combine, bool kAverage = false>
FERRY_WIDEST_VECTORS void reduce(std::byte* result, Reduction::Sources sources, size_t nbytes) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  constexpr size_t kBlock = kBlockBytes / sizeof(Wide);
  alignas(64) Wide totals[kBlock], widened[kBlock];
  for (size_t start = 0; start < nbytes; start += kBlock * sizeof(Stored)) {
    size_t count = std::min(kBlock, (nbytes - start) / sizeof(Stored));
    const std::byte* first = sources[0] + start;
    for (size_t i = widen_some<Format>(totals, first, count); i < count; ++i)
      totals[i] = load<Format>(first, i);
    for (const std::byte* source : sources.subspan(1)) {
      size_t some = widen_some<Format>(widened, source + start, count);
      for (size_t i = 0; i < some; ++i)
        totals[i] = static_cast<Wide>(combine(totals[i], widened[i]));
      for (size_t i = some; i < count; ++i)
        totals[i] = static_cast<Wide>(combine(totals[i], load<Format>(source + start, i)));
    }
    if constexpr (kAverage) {
      for (size_t i = 0; i < count; ++i) totals[i] /= static_cast<Wide>(sources.size());
    }
    for (size_t i = narrow_some<Format>(result + start, totals, count); i < count; ++i) {
      Stored value = Format::narrow(totals[i]);
      std::memcpy(result + start + i * sizeof value, &value, sizeof value);
    }
  }
}

template <class Format>
Kernel for_floats(std::string_view operation) {
  if (operation == "sum") return reduce<Format, kSum>;
  if (operation == "product") return reduce<Format, kProduct>;
  if (operation == "min") return reduce<Format, kMin>;
  if (operation == "max") return reduce<Format, kMax>;
  if (operation == "avg") return reduce<Format, kSum, true>;
  return nullptr;
}

template <class Format>
Kernel for_complex(std::string_view operation) {
  return operation == "sum" || operation == "avg" ? for_floats<Format>(operation) : nullptr;
}

template <class T>
Kernel for_integers(std::string_view operation) {
  using Bits = formats::Integer<std::make_unsigned_t<T>>;
  using Bytes = formats::Integer<uint8_t>;
  if (operation == "sum") return reduce<Bits, kSum>;
  if (operation == "product") return reduce<Bits, kProduct>;
  if (operation == "min") return reduce<formats::Integer<T>, kMin>;
  if (operation == "max") return reduce<formats::Integer<T>, kMax>;
  if (operation == "band") return reduce<Bytes, kAnd>;
  if (operation == "bor") return reduce<Bytes, kOr>;
  if (operation == "bxor") return reduce<Bytes, kXor>;
  return nullptr;
}

Kernel for_bools(std::string_view operation) {
  using formats::Bool;
  if (operation == "sum" || operation == "max" || operation == "bor") return reduce<Bool, kOr>;
  if (operation == "product" || operation == "min" || operation == "band")
    return reduce<Bool, kAnd>;
  return operation == "bxor" ? reduce<Bool, kXor> : nullptr;
}

constexpr std::pair<std::string_view, Kernel (*)(std::string_view)> kTypes[] = {
    {"float16", for_floats<formats::Float16>},
    {"bfloat16", for_floats<formats::BFloat16>},
    {"float32", for_floats<formats::Float<float>>},
    {"float64", for_floats<formats::Float<double>>},
    {"complex64", for_complex<formats::Float<float>>},
    {"complex128", for_complex<formats::Float<double>>},
    {"int8", for_integers<int8_t>},
    {"int16", for_integers<int16_t>},
    {"int32", for_integers<int32_t>},
    {"int64", for_integers<int64_t>},
    {"uint8", for_integers<uint8_t>},
    {"uint16", for_integers<uint16_t>},
    {"uint32", for_integers<uint32_t>},
    {"uint64", for_integers<uint64_t>},
    {"bool", for_bools},
};

}  // namespace

Reduction::Reduction(std::string_view type, std::string_view operation) {
  for (auto [name, choose] : kTypes) {
    if (name == type) kernel_ = choose(operation);
  }
  if (kernel_ == nullptr) {
    throw Error(Code::kInvalid,
                "there is no reduction " + std::string(operation) + " of " + std::string(type));
  }
}

void Reduction::apply(std::byte* result, Sources sources, size_t nbytes) const {
  // One rank may have told its processor to flush subnormals to zero.
#if defined(__x86_64__)
  // The kernels use no x87 instruction, and saving that unit's state takes longer than a small sum.
  unsigned callers = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK);
  kernel_(result, sources, nbytes);
  _mm_setcsr(callers);
#else
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);
  kernel_(result, sources, nbytes);
  std::fesetenv(&callers);
#endif
}

}  // namespace ferry

#include "memory/cast.hpp"

#include <cstring>

#include "memory/formats.hpp"

namespace ferry {
namespace {

// torch rounds twice from float64 to a narrow type, since it too goes through float32.
template <class From, class To>
FERRY_WIDEST_VECTORS void convert_items(std::byte* __restrict to, const std::byte* __restrict from,
                                        size_t count) {
  for (size_t i = 0; i < count; ++i) {
    typename From::Stored in;
    std::memcpy(&in, from + i * sizeof in, sizeof in);
    typename To::Stored out = To::narrow(static_cast<float>(From::widen(in)));
    std::memcpy(to + i * sizeof out, &out, sizeof out);
  }
}

template <class From, class... To>
std::array<Cast, sizeof...(To)> casts_from() {
  return {
      Cast{convert_items<From, To>, sizeof(typename From::Stored), sizeof(typename To::Stored)}...};
}

template <class... Each>
auto all_casts(formats::List<Each...>) {
  return std::array{casts_from<Each, Each...>()...};
}

}  // namespace

Cast Cast::between(size_t from, size_t to) {
  static const auto casts = all_casts(formats::CastFormats{});
  Cast cast = casts.at(from).at(to);
  cast.from_type = from;
  cast.to_type = to;
  return cast;
}

}  // namespace ferry

#include "wire/listing.hpp"

#include "wire/codec.hpp"

namespace ferry {
namespace {

constexpr size_t kMaxAxes = 64;

Listing::Part decode_part(Decoder& in) {
  auto address = in.get<uintptr_t>();
  auto run = in.get<uint64_t>();
  auto device = in.get<Device>();
  bool raw = in.get<uint8_t>();
  std::vector<Axis> axes;
  in.get_list(axes);
  if (run == 0 || axes.size() > kMaxAxes) throw_malformed("a span is impossible");
  Listing::Part part{Span::strided(reinterpret_cast<void*>(address), run, axes),
                     in.get<Listing::Place>()};
  part.span.device = device;
  part.span.raw = raw;

  // Offsets wrap if the span reaches below the segment, and then fail this too.
  auto [low, high] = part.span.reach();
  uint64_t first = part.place.offset + (low - address), end = part.place.offset + (high - address);
  if (part.place.segment != 0 && (first >= end || end > part.place.segment_bytes)) {
    throw_malformed("a span lies outside its segment");
  }
  return part;
}

}  // namespace

std::string Listing::encode() const {
  std::string body;
  Encoder out(body);
  out.put(nbytes);
  out.put<uint8_t>(writable);
  out.put(slot);
  out.put(sequence);
  out.put_list<char>(description);
  out.put<uint64_t>(types.size());
  for (const auto& [range, dtype] : types) {
    out.put(range);
    out.put_list<char>(dtype);
  }
  out.put_list<char>(device_export);
  out.put<uint64_t>(parts.size());
  for (const auto& [span, place] : parts) {
    out.put(reinterpret_cast<uintptr_t>(span.base));
    out.put(span.run);
    out.put(span.device);
    out.put<uint8_t>(span.raw);
    out.put_list<Axis>(span.axes);
    out.put(place);
  }
  return body;
}

Listing Listing::decode(std::string_view body) {
  Decoder in(body);
  Listing listing;
  listing.nbytes = in.get<uint64_t>();
  listing.writable = in.get<uint8_t>();
  listing.slot = in.get<uint32_t>();
  listing.sequence = in.get<uint64_t>();
  in.get_list(listing.description);
  for (auto count = in.get<uint64_t>(); count > 0; --count) {
    auto range = in.get<Extent>();
    in.get_list(listing.types.emplace_back(range).dtype);
  }
  in.get_list(listing.device_export);
  auto count = in.get<uint64_t>();
  if (count > Layout::kMaxSpans) throw_malformed("a region has too many spans");
  while (count-- > 0) listing.parts.push_back(decode_part(in));
  return listing;
}

}  // namespace ferry

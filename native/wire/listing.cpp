#include "wire/listing.hpp"

namespace ferry {

constexpr size_t kMaxAxes = 64;

void encode_span(Encoder& out, const Span& span) {
  out.put(reinterpret_cast<uintptr_t>(span.base));
  out.put(span.run);
  out.put(span.device);
  out.put_list<Axis>(span.axes);
}

Span decode_span(Decoder& in) {
  auto* address = reinterpret_cast<void*>(in.get<uintptr_t>());
  auto run = in.get<uint64_t>();
  auto device = in.get<Device>();
  std::vector<Axis> axes;
  in.get_list(axes);
  if (run == 0 || axes.size() > kMaxAxes) throw_malformed("a span has no bytes or too many axes");
  Span span = Span::strided(address, run, axes);
  span.device = device;
  return span;
}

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
  out.put<uint8_t>(on_device);
  out.put<uint8_t>(passed_over.size());
  for (const auto& [bit, why] : passed_over) {
    out.put(bit);
    out.put_list<char>(why);
  }
  body += memory;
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
  listing.on_device = in.get<uint8_t>();
  for (auto count = in.get<uint8_t>(); count > 0; --count) {
    auto bit = in.get<uint8_t>();
    in.get_list(listing.passed_over.emplace_back(bit, "").second);
  }
  listing.memory = in.rest();
  return listing;
}

}  // namespace ferry

#include "streams/rdma/descriptor.hpp"

#include "base/codec.hpp"

namespace ferry::rdma {

std::string Descriptor::encode() const {
  std::string bytes;
  Encoder out(bytes);
  out.put(connection);
  out.put(nearest);
  out.put_list<Window>(windows);
  out.put_rest<uint32_t>(keys);
  return bytes;
}

Descriptor Descriptor::decode(std::string_view bytes, size_t port_count) {
  Decoder in(bytes);
  Descriptor decoded{in.get<Token>(), in.get<PortSet>()};
  in.get_list(decoded.windows);
  in.get_rest(decoded.keys);
  if (decoded.windows.size() > kMaxWindows ||
      decoded.keys.size() != decoded.windows.size() * port_count)
    throw_malformed("its RDMA descriptor has too many windows, or the wrong number of keys");
  for (const Window& window : decoded.windows) {
    uint64_t end;
    if (window.nbytes == 0 || __builtin_add_overflow(decoded.nbytes(), window.nbytes, &end))
      throw_malformed("its RDMA descriptor has a window that is empty or too large");
    decoded.ends.push_back(end);
  }
  return decoded;
}

Descriptor::Place Descriptor::locate(uint64_t offset, size_t port) const {
  size_t index = std::ranges::upper_bound(ends, offset) - ends.begin();
  uint64_t left = ends[index] - offset;
  return {windows[index].address + windows[index].nbytes - left,
          keys[index * (keys.size() / windows.size()) + port], left};
}

}  // namespace ferry::rdma

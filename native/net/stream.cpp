#include "net/stream.hpp"

#include <algorithm>
#include <cstring>

#include "device/copy.hpp"

namespace ferry {

std::unique_ptr<EncryptedStream> Stream::encrypt(Role, const Digest&) const {
  throw Error(Code::kUnavailable, std::string(type_.info.name) + " cannot be encrypted");
}

size_t Stream::copy_runs(std::span<const iovec> runs, Flow flow, std::span<std::byte> buffer,
                         bool raw) {
  size_t moved = 0;
  for (const iovec& run : runs) {
    size_t length = std::min(run.iov_len, buffer.size() - moved);
    if (length == 0) break;
    void *from = run.iov_base, *to = buffer.data() + moved;
    if (flow == kOutOfBuffer) std::swap(from, to);
    if (!raw) {
      std::memcpy(to, from, length);
    } else if (size_t copied = guarded_copy(to, from, length); copied < length) {
      return moved + copied > 0 ? moved + copied : kUnmapped;
    }
    moved += length;
  }
  return moved;
}

}  // namespace ferry

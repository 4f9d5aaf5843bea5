#include "device/bounce.hpp"

#include "device/staging.hpp"

namespace ferry {

// Keeps a request within 64 KiB, as a span counts for two and each of its axes for one.
constexpr size_t kMaxBounceEntries = 3968;

DeviceBounce::Readable DeviceBounce::take(Cursor& from, uint64_t limit) const {
  std::vector<Span> taken, unmapped;
  limit = std::min(limit, DeviceStaging::kBytes);
  for (size_t entries = 0; limit > 0 && entries < kMaxBounceEntries;) {
    const Span& span = taken.emplace_back(from.take_span(limit));
    limit -= span.nbytes;
    if (span.device.index != kUnmapped) continue;
    unmapped.push_back(span);
    entries += 2 + span.axes.size();
  }
  Batch batch = unmapped.empty() ? Batch{} : fetch(unmapped);
  Readable readable{.keeper = std::move(batch.keeper)};
  for (Span& span : taken) {
    if (span.device.index == kUnmapped) {
      span = Span::contiguous(batch.data, span.nbytes, batch.device);
      batch.data += span.nbytes;
    }
    readable.layout.append(std::move(span));
  }
  return readable;
}

}  // namespace ferry

#include "addressing/address_batch.hpp"

#include <map>
#include <ranges>

#include "device/driver.hpp"

namespace ferry {
namespace {

using BlockSide = uint64_t AddressBlock::*;

bool destinations_overlap(std::span<const AddressBlock> blocks, BlockSide destination) {
  if (blocks.size() < 2) return false;
  uint64_t lowest = std::ranges::min(blocks, {}, destination).*destination;
  Plan plan;
  plan.reserve(blocks.size());
  for (const AddressBlock& block : blocks)
    plan.add({plan.nbytes(), block.*destination - lowest, block.length});
  return plan.find_overlap().has_value();
}

std::vector<AddressBlock> without_overlaps(std::span<const AddressBlock> blocks,
                                           BlockSide destination) {
  std::vector<AddressBlock> kept;
  std::map<uint64_t, uint64_t> taken;  // The end of each range that later blocks fill, by start.
  for (const AddressBlock& block : blocks | std::views::reverse) {
    uint64_t start = block.*destination, end = start + block.length;
    auto keep = [&](uint64_t from, uint64_t to) {
      if (from < to)
        kept.push_back({block.local + from - start, block.remote + from - start, to - from});
    };
    auto next = taken.upper_bound(start);
    if (next != taken.begin() && std::prev(next)->second >= start) --next;
    uint64_t low = start, reached = start;
    for (; next != taken.end() && next->first <= end; next = taken.erase(next)) {
      keep(reached, next->first);
      low = std::min(low, next->first);
      reached = next->second;
    }
    keep(reached, end);
    taken[low] = std::max(reached, end);
  }
  std::ranges::reverse(kept);
  return kept;
}

Span span_at(uint64_t address, uint64_t nbytes, Device device) {
  Span span = Span::contiguous(reinterpret_cast<void*>(address), nbytes, device);
  span.raw = !span.on_device();
  if (span.on_device()) blocks_under(device, address, address + nbytes);
  return span;
}

}  // namespace

AddressBatch::AddressBatch(Direction direction, std::vector<AddressBlock> blocks)
    : direction_(direction), blocks_(std::move(blocks)) {
  for (auto [local, remote, length] : blocks_) {
    if ((local | remote | length) >= kAddressLimit) {
      throw Error(Code::kOutOfRange,
                  "an address or a length of the batch lies outside the address space");
    }
  }
  std::erase_if(blocks_, [](const AddressBlock& block) { return block.length == 0; });
  BlockSide destination =
      direction == Direction::kRead ? &AddressBlock::local : &AddressBlock::remote;
  if (destinations_overlap(blocks_, destination))
    overlapping_ = std::exchange(blocks_, without_overlaps(blocks_, destination));
  for (const AddressBlock& block : blocks_) nbytes_ += block.length;
}

LocalMemory::LocalMemory(std::span<const AddressBlock> blocks) {
  if ((one_span_ = blocks.empty() || try_one_span(blocks))) return;
  layout.reserve(blocks.size());
  for (const AddressBlock& block : blocks)
    layout.append(span_at(block.local, block.length, device_holding(block.local)));
}

// One span around all the blocks is the cheapest, and its gaps are never touched.
bool LocalMemory::try_one_span(std::span<const AddressBlock> blocks) {
  uint64_t low = kAddressLimit, high = 0;
  for (const AddressBlock& block : blocks) {
    low = std::min(low, block.local);
    high = std::max(high, block.local + block.length);
  }
  Device device = device_holding(low);
  auto on_device = [](const AddressBlock& block) {
    return device_holding(block.local).kind != Device::kHost;
  };
  bool may_be_mixed = device.kind == Device::kHost && blocks.size() > 1 &&
                      (Driver::if_loaded(Device::kCuda) || Driver::if_loaded(Device::kNpu));
  if (may_be_mixed && std::ranges::any_of(blocks, on_device)) return false;
  // A driver refuses a span with a gap that is not its memory.
  if (!attempt([&] { layout.append(span_at(low, high - low, device)); }).ok()) return false;
  position_ = low;
  return true;
}

uint64_t LocalMemory::next_offset(const AddressBlock& block) {
  return one_span_ ? block.local - position_ : std::exchange(position_, position_ + block.length);
}

}  // namespace ferry

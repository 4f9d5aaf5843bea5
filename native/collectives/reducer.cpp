#include "collectives/reducer.hpp"

namespace ferry {
namespace {

// A piece is still in the cache when it is reduced, and again when its result is sent on.
constexpr size_t kMaxPieceBytes = 2 * MiB;
constexpr size_t kMinPieceBytes = 64 * KiB;
constexpr size_t kScratchBytes = 16 * MiB;
constexpr size_t kSliceAlignment = 64;

void store(Bytes slice, size_t start, Bytes total) {
  if (!total.empty()) std::ranges::copy(total, slice.begin() + start);
}

}  // namespace

Reducer::Reducer(Rounds& rounds)
    : rounds_(rounds),
      piece_bytes_(std::clamp(kScratchBytes / rounds.size() / kSliceAlignment * kSliceAlignment,
                              kMinPieceBytes, kMaxPieceBytes)) {}

void Reducer::allreduce(std::string_view header, Bytes memory, const Reduction& reduction) {
  if (memory.size() <= rounds_.inline_bytes()) {
    payloads_.assign(rounds_.size(), memory);
    return combine(memory, open(header, memory.size()), reduction);
  }
  open_silently(header);
  std::vector<Bytes> slices = cut(memory);
  reduce_slices(slices, reduction, [&](size_t start, Bytes total) {
    store(slices[rounds_.rank()], start, total);
    for (size_t peer : rounds_.peers()) {
      sends_.push_back({peer, total});
      receives_.push_back({peer, piece_of(slices[peer], start)});
    }
  });
}

void Reducer::reduce(std::string_view header, Bytes memory, const Reduction& reduction,
                     size_t root) {
  bool is_root = rounds_.rank() == root;
  if (memory.size() <= rounds_.inline_bytes()) {
    payloads_.assign(rounds_.size(), {});
    payloads_.at(root) = memory;
    std::span<const Bytes> sources = open(header, is_root ? memory.size() : 0);
    if (is_root) combine(memory, sources, reduction);
    return;
  }
  open_silently(header);
  std::vector<Bytes> slices = cut(memory);
  reduce_slices(slices, reduction, [&](size_t start, Bytes total) {
    if (!is_root) return sends_.push_back({root, total});
    store(slices[root], start, total);
    for (size_t peer : rounds_.peers()) receives_.push_back({peer, piece_of(slices[peer], start)});
  });
}

void Reducer::reduce_scatter(std::string_view header, Bytes result, std::span<const Bytes> parts,
                             const Reduction& reduction) {
  if (parts.size() != rounds_.size() || parts[rounds_.rank()].size() != result.size())
    throw Error(Code::kInvalid, "a reducescatter needs a part for each rank that fits its result");
  if (std::ranges::max(parts, {}, &Bytes::size).size() <= rounds_.inline_bytes()) {
    payloads_.assign(parts.begin(), parts.end());
    return combine(result, open(header, result.size()), reduction);
  }
  open_silently(header);
  reduce_slices(parts, reduction, [&](size_t start, Bytes total) { store(result, start, total); });
}

void Reducer::free_scratch() {
  std::lock_guard lock(scratch_mutex_);
  scratch_.reset();
}

std::span<const Bytes> Reducer::open(std::string_view header, size_t expected) {
  expected_.assign(rounds_.size(), expected);
  return rounds_.open(header, payloads_, expected_);
}

void Reducer::open_silently(std::string_view header) {
  payloads_.assign(rounds_.size(), {});
  open(header, 0);
}

void Reducer::combine(Bytes result, std::span<const Bytes> sources, const Reduction& reduction) {
  sources_.clear();
  for (Bytes source : sources) sources_.push_back(source.data());
  reduction.apply(result.data(), sources_, result.size());
}

std::vector<Bytes> Reducer::cut(Bytes memory) const {
  size_t row = rounds_.size() * kSliceAlignment;
  size_t step = (memory.size() + row - 1) / row * kSliceAlignment;
  std::vector<Bytes> slices;
  while (slices.size() < rounds_.size()) {
    slices.push_back(memory.first(std::min(step, memory.size())));
    memory = memory.subspan(slices.back().size());
  }
  return slices;
}

Bytes Reducer::piece_of(Bytes slice, size_t start) const {
  Bytes rest = slice.subspan(std::min(start, slice.size()));
  return rest.first(std::min(piece_bytes_, rest.size()));
}

void Reducer::reduce_slices(std::span<const Bytes> slices, const Reduction& reduction,
                            const PassOn& pass_on) {
  size_t rank = rounds_.rank(), successor = (rank + 1) % rounds_.size();
  std::shared_ptr<std::byte> memory = scratch();
  std::vector<std::byte*> rooms;
  for (size_t i = 0; i < rounds_.size(); ++i) rooms.push_back(memory.get() + i * piece_bytes_);
  std::vector<Bytes> sources(rounds_.size());
  sends_.clear();
  receives_.clear();
  size_t longest = std::ranges::max(slices, {}, &Bytes::size).size();
  for (size_t start = 0; start < longest; start += piece_bytes_) {
    Bytes own = sources[rank] = piece_of(slices[rank], start);
    for (size_t peer : rounds_.peers()) {
      sources[peer] = {rooms[peer], own.size()};
      sends_.push_back({peer, piece_of(slices[peer], start)});
      receives_.push_back({peer, sources[peer]});
    }
    rounds_.transfer(sends_, receives_);
    // The total replaces a piece that has just arrived, since no other core has that in its cache.
    Bytes total(rooms[successor], own.size());
    combine(total, sources, reduction);
    pass_on(start, total);
    // This rank's own room is spare, and holds the total until it has been sent.
    std::swap(rooms[rank], rooms[successor]);
  }
  rounds_.transfer(sends_, receives_);
}

std::shared_ptr<std::byte> Reducer::scratch() {
  std::lock_guard lock(scratch_mutex_);
  // Local peers map it, which is a faster way to a total than reading the tensor.
  if (!scratch_) scratch_ = allocate_shared(rounds_.size() * piece_bytes_);
  return scratch_;
}

}  // namespace ferry

#pragma once

#include <functional>
#include <mutex>

#include "collectives/reduce.hpp"
#include "collectives/rounds.hpp"

namespace ferry {

// The collective calls that reduce, on contiguous host memory.
//
// Each element is reduced in the order of the ranks, by all of them if the tensor is small and by
// one otherwise. So its bits depend on neither the rank nor the size of the tensor.
class Reducer {
 public:
  explicit Reducer(Rounds& rounds);

  void allreduce(std::string_view header, Bytes memory, const Reduction& reduction);
  void reduce(std::string_view header, Bytes memory, const Reduction& reduction, size_t root);
  // `parts` has this rank's contribution for each rank.
  void reduce_scatter(std::string_view header, Bytes result, std::span<const Bytes> parts,
                      const Reduction& reduction);
  // Any thread may call it. A call under way keeps the memory until it ends.
  void free_scratch();

 private:
  // Takes the offset of a piece and its total. The messages that it adds travel with the next
  // piece.
  using PassOn = std::function<void(size_t start, Bytes total)>;

  // Opens the call, and sends `payloads_`.
  std::span<const Bytes> open(std::string_view header, size_t expected);
  void open_silently(std::string_view header);
  void combine(Bytes result, std::span<const Bytes> sources, const Reduction& reduction);
  // A slice for each rank, each of whole elements. The last ones may be empty.
  std::vector<Bytes> cut(Bytes memory) const;
  Bytes piece_of(Bytes slice, size_t start) const;
  // Reduces every rank's slice for this one, a piece at a time.
  void reduce_slices(std::span<const Bytes> slices, const Reduction& reduction,
                     const PassOn& pass_on);
  std::shared_ptr<std::byte> scratch();

  Rounds& rounds_;
  const size_t piece_bytes_;
  std::mutex scratch_mutex_;
  std::shared_ptr<std::byte> scratch_;
  std::vector<Bytes> payloads_;
  std::vector<size_t> expected_;
  std::vector<const std::byte*> sources_;
  std::vector<Part> sends_, receives_;
};

}  // namespace ferry

#pragma once

#include <deque>
#include <map>

#include "python/buffer_ref.hpp"
#include "python/dlpack_abi.hpp"

namespace ferry::python {

// Many arrays, kept in place, in which plans name boxes. Use it under the GIL.
class HeldArrays {
 public:
  // Instances of exactly the `tensor_types` are torch tensors with no meaning beyond their bytes.
  HeldArrays(nb::list arrays, bool writable, nb::tuple tensor_types);
  HeldArrays(const HeldArrays&) = delete;

  // Equal for two lists whose arrays agree in type, shape, strides and device, and overlap alike.
  const std::string& signature();
  const std::set<UserStream>& user_streams() const { return buffer_ref_.user_streams_; }

  // A box is a row of a table: the array's index, a byte offset from its first element, the size
  // of an element, and a count and a byte stride for each axis. Throws if it leaves the array.
  Span box(std::span<const int64_t> row) const;
  // Tells autograd that the array changes.
  void note_written(size_t index);

 private:
  struct Array {
    Span span;
    nb::handle tensor;
  };
  // What `view_of` has said of a tensor holds for others of its element type and device.
  using Kind = std::array<int32_t, 4>;

  bool add_like_earlier(nb::handle tensor, const nb::dlpack::dltensor& described, Kind kind);
  void add_described(nb::handle object);

  const bool writable_;
  nb::tuple objects_;
  BufferRef buffer_ref_;
  std::deque<StorageHold> holds_;
  std::vector<Array> arrays_;
  std::map<Kind, size_t> first_of_kind_;
  std::vector<Axis> axes_;
  std::string signature_;
  bool signed_overlaps_ = false;
};

using Table = nb::ndarray<const int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

inline std::span<const int64_t> row_of(const Table& table, size_t index) {
  return {table.data() + index * table.shape(1), table.shape(1)};
}

// Boxes laid end to end, which every verb takes as its buffer.
struct HeldBoxes {
  nb::object arrays;  // A `HeldArrays`.
  Table table;
};

}  // namespace ferry::python

// Copies between boxes of many arrays, which is how a plan is carried out in one process.

#include <nanobind/stl/vector.h>

#include "device/cast_copy.hpp"
#include "device/parallel_copy.hpp"
#include "memory/mapping.hpp"
#include "python/held_arrays.hpp"

namespace ferry::python {
namespace {

// For each box, 0 or else one more than `from * Cast::kTypes.size() + to`.
using CastCodes = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

struct BoxBatch {
  std::optional<Cast> cast;
  Layout to, from;
};

std::vector<BoxBatch> batches_of(HeldArrays& dst, const Table& to, const HeldArrays& src,
                                 const Table& from, const CastCodes& casts) {
  if (to.shape(0) != from.shape(0) || to.shape(0) != casts.shape(0))
    throw Error(Code::kInvalid, "the tables of a copy differ in length");
  std::vector<BoxBatch> batches;
  std::map<int64_t, size_t> filling;
  for (size_t i = 0; i < to.shape(0); ++i) {
    auto [slot, is_new] = filling.try_emplace(casts(i), batches.size());
    if (is_new || batches[slot->second].to.size() == Layout::kMaxSpans) {
      slot->second = batches.size();
      BoxBatch& added = batches.emplace_back();
      constexpr size_t kTypes = Cast::kTypes.size();
      if (size_t code = casts(i))
        added.cast = Cast::between((code - 1) / kTypes, (code - 1) % kTypes);
      if (batches.size() == 1) {
        added.to.reserve(to.shape(0));
        added.from.reserve(to.shape(0));
      }
    }
    BoxBatch& batch = batches[slot->second];
    Span out = dst.box(row_of(to, i)), in = src.box(row_of(from, i));
    Cast sizes = batch.cast.value_or(Cast{nullptr, 1, 1});
    if (out.nbytes % sizes.to_itemsize != 0 ||
        out.nbytes / sizes.to_itemsize * sizes.from_itemsize != in.nbytes) {
      throw Error(Code::kOutOfRange, "the sizes of a copy differ");
    }
    if (auto [low, high] = out.reach(); out.raw && low < high && !can_be_written(low, high))
      throw Error(unmapped_address());
    batch.to.append(std::move(out));
    batch.from.append(std::move(in));
  }
  return batches;
}

Status copy_batch(BoxBatch& batch) {
  if (batch.to.nbytes() == 0) return {};
  Workers& workers = per_process<Workers>();
  if (batch.cast) return cast_copy(batch.to, batch.from, *batch.cast, workers);
  Plan plan;
  plan.add({0, 0, batch.to.nbytes()});
  Gate open;
  return ParallelCopy::run({.to = &batch.to,
                            .from = std::make_shared<CopySource>(std::move(batch.from)),
                            .plan = &plan,
                            .stores = ParallelCopy::stores_for(plan.nbytes()),
                            .gate = &open,
                            .check_source = [] { return Status(); }},
                           workers);
}

// Whatever can be checked is checked before the first store, and Ctrl-C waits for the last. Python
// raises that as this returns, so an entry is added to `copied` to tell the caller what happened.
void copy_boxes(HeldArrays& dst, const Table& to, const HeldArrays& src, const Table& from,
                const CastCodes& casts, nb::list copied) {
  std::vector<BoxBatch> batches = batches_of(dst, to, src, from, casts);
  std::set<UserStream> streams = dst.user_streams();
  streams.insert(src.user_streams().begin(), src.user_streams().end());
  std::shared_ptr<Operation> ready;
  if (!streams.empty()) without_gil([&] { ready = after_queued_work(streams); });
  if (ready) await(*ready);
  for (const BoxBatch& batch : batches) require(batch.to.check_in_place());
  for (size_t i = 0; i < to.shape(0); ++i) dst.note_written(to(i, 0));
  without_gil([&] {
    for (BoxBatch& batch : batches) require(copy_batch(batch));
  });
  for (const BoxBatch& batch : batches) require(batch.to.check_in_place());
  copied.append(true);
}

// For each box, an array to fill it through, or None unless it is one run of checked host memory.
// It throws if torch has moved a tensor since it was held.
nb::list arrays_for(const nb::object& held, const Table& boxes) {
  HeldArrays& dst = nb::cast<HeldArrays&>(held);
  nb::list arrays;
  for (size_t i = 0; i < boxes.shape(0); ++i) {
    Span span = dst.box(row_of(boxes, i));
    if (span.on_device() || span.raw || !span.axes.empty()) {
      arrays.append(nb::none());
      continue;
    }
    Layout layout;
    layout.append(span);
    require(layout.check_in_place());
    dst.note_written(boxes(i, 0));
    arrays.append(nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(span.base, {span.nbytes}, held));
  }
  return arrays;
}

}  // namespace

void bind_boxes(nb::module_& module) {
  nb::class_<HeldArrays>(module, "HeldArrays")
      .def(nb::init<nb::list, bool, nb::tuple>(), "arrays"_a, "writable"_a, "tensor_types"_a)
      .def_prop_ro("signature", [](HeldArrays& self) { return as_bytes(self.signature()); });
  nb::class_<HeldBoxes>(module, "HeldBoxes")
      .def(nb::init<nb::object, Table>(), "arrays"_a, "table"_a);
  module.def("copy_boxes", copy_boxes, "dst"_a, "to"_a, "src"_a, "source"_a, "casts"_a, "copied"_a);
  module.def("arrays_for", arrays_for, "held"_a, "boxes"_a);
  module.def("cast_types",
             [] { return std::vector<const char*>(Cast::kTypes.begin(), Cast::kTypes.end()); });
}

}  // namespace ferry::python

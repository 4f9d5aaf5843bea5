#include <nanobind/stl/string_view.h>

#include "collectives/reduce.hpp"
#include "python/buffer_ref.hpp"

namespace ferry::python {
namespace {

// Below this, handing the GIL over and back may cost more than the work.
constexpr size_t kBriefBytes = 128 * KiB;

void apply(const Reduction& reduction, nb::handle result, const nb::list& sources) {
  BufferRef buffer_ref;
  Layout target = buffer_ref.borrow(result, {.writable = true});
  if (target.nbytes() == 0) return;
  std::vector<const std::byte*> addresses;
  for (nb::handle source : sources) {
    auto bytes = buffer_ref.borrow_items<std::byte>(source);
    if (bytes.size() != target.nbytes()) throw Error(Code::kInvalid, "the arrays differ in size");
    addresses.push_back(bytes.data());
  }
  if (addresses.empty() || target[0].run != target.nbytes() || target.raw())
    throw Error(Code::kInvalid, "a reduction needs sources, and a contiguous result");
  auto work = [&] { reduction.apply(target[0].base, addresses, target.nbytes()); };
  target.nbytes() * addresses.size() <= kBriefBytes ? work() : without_gil(work);
}

}  // namespace

void bind_collectives(nb::module_& module) {
  nb::class_<Reduction>(module, "Reduction")
      .def(nb::init<std::string_view, std::string_view>(), "dtype"_a, "operation"_a)
      .def("apply", apply, "result"_a, "sources"_a);
  module.def(
      "require_disjoint",
      [](nb::handle buffers) { BufferRef().borrow(buffers, {}).require_disjoint(); }, "buffers"_a);
  module.def(
      "bytes_at",
      [](uintptr_t address, size_t nbytes) {
        return view_of_memory(reinterpret_cast<void*>(address), nbytes);
      },
      "address"_a, "nbytes"_a);
}

}  // namespace ferry::python

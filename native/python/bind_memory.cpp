#include "memory/allocate.hpp"
#include "memory/segment.hpp"
#include "python/arrays.hpp"
#include "python/buffer_ref.hpp"

namespace ferry::python {
namespace {

template <auto allocate>
auto new_bytes(uint64_t nbytes) {
  std::shared_ptr<std::byte> block;
  without_gil([&] { block = allocate(nbytes); });
  return bytes_held_by(block, block.get(), nbytes);
}

template <class Array>
nb::object describe_dlpack(const Array& array, bool readonly) {
  nb::list shape, strides;
  for (size_t i = 0; i < array.ndim(); ++i) {
    shape.append(array.shape(i));
    strides.append(array.stride(i));
  }
  nb::dlpack::dtype type = array.dtype();
  return nb::make_tuple(reinterpret_cast<uintptr_t>(array.data()), nb::tuple(shape),
                        nb::tuple(strides), nb::make_tuple(type.code, type.bits, type.lanes),
                        readonly, keeper_of(array));
}

nb::object import_dlpack(nb::handle object) {
  if (nb::ndarray<> array; nb::try_cast(object, array, false)) return describe_dlpack(array, false);
  if (nb::ndarray<nb::ro> array; nb::try_cast(object, array, false))
    return describe_dlpack(array, true);
  throw Error(Code::kInvalid, "the object could not be exported through DLPack");
}

}  // namespace

void bind_memory(nb::module_& module) {
  module.def("set_viewer", BufferRef::set_viewer, "viewer"_a, "namer"_a);
  module.def(
      "memory_owner",
      [](nb::handle buffer) {
        nb::handle owner = BufferRef::memory_owner(buffer);
        return owner ? nb::borrow(owner) : nb::none();
      },
      "buffer"_a);
  module.def(
      "may_be_mapped_file",
      [](uintptr_t low, uintptr_t high) {
        return !Segment::holding(low, high) && may_be_mapped_file(low, high);
      },
      "low"_a, "high"_a);
  module.def("allocate_shared", new_bytes<allocate_shared>, "nbytes"_a);
  module.def("allocate_segment", new_bytes<allocate_segment>, "nbytes"_a);
  module.def("allocate_private", new_bytes<allocate_private>, "nbytes"_a);
  module.def("trim_private_pool", [] { without_gil(trim_private_pool); });
  module.def("import_dlpack", import_dlpack, "source"_a);
}

}  // namespace ferry::python

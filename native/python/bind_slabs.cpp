// What a pool of shared memory needs: a whole segment, and a private view of one.

#include <sys/mman.h>

#include "memory/segment.hpp"
#include "python/arrays.hpp"

namespace ferry::python {
namespace {

// Only the part that is asked for gets memory.
auto first_bytes(const Handle<Segment>& segment, uint64_t nbytes) {
  if (nbytes > segment->nbytes())
    throw Error(Code::kOutOfRange, "the segment is smaller than the requested size");
  without_gil([&] { segment->prepare({0, nbytes}); });
  return bytes_held_by(segment.shared(), segment->data(), nbytes);
}

// Copy on write. It starts on a huge page, so a file of huge pages costs one fault for each.
auto map_privately(int fd, uint64_t nbytes) {
  Mapping mapping = Mapping::anonymous(nbytes);
  std::byte* data = mapping.data();
  if (mmap(data, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, fd, 0) ==
      MAP_FAILED) {
    throw_errno("mmap");
  }
  madvise(data, nbytes, MADV_HUGEPAGE);
  return bytes_held_by(std::move(mapping), data, nbytes);
}

}  // namespace

void bind_slabs(nb::module_& module) {
  module.def("map_privately", map_privately, "fd"_a, "nbytes"_a);
  nb::class_<Handle<Segment>>(module, "Segment")
      .def(
          "__init__",
          [](Handle<Segment>* self, uint64_t nbytes) {
            require_fits_in_memory(nbytes);
            new (self) Handle(Segment::create(nbytes));
          },
          "nbytes"_a)
      .def("fileno", [](const Handle<Segment>& self) { return self->memfd().get(); })
      .def("first", first_bytes, "nbytes"_a);
}

}  // namespace ferry::python

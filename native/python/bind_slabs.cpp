// What a pool of shared memory needs: a whole segment, a fast way to fill it, and a private view.

#include <nanobind/ndarray.h>
#include <sys/mman.h>

#include "memory/parallel_copy.hpp"
#include "memory/segment.hpp"
#include "python/loan.hpp"

namespace ferry::python {
namespace {

template <class Owner>
auto bytes_held_by(Owner owner, std::byte* data, uint64_t nbytes) {
  nb::capsule keeper(new Owner(std::move(owner)),
                     [](void* held) noexcept { delete static_cast<Owner*>(held); });
  return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(data, {nbytes}, keeper);
}

// Only the part that is asked for gets memory.
auto first_bytes(const Handle<Segment>& segment, uint64_t nbytes) {
  if (nbytes > segment->nbytes()) throw Error(Code::kOutOfRange, "the segment is smaller");
  without_gil([&] { segment->prepare(nbytes); });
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

class LocalCopy final : public Operation {
 public:
  LocalCopy(Layout to, Layout from) : to_(std::move(to)), from_(std::move(from)) {
    plan_.add({0, 0, to_.nbytes()});
  }

  static void start(const std::shared_ptr<LocalCopy>& self) {
    self->copy_ = std::make_shared<ParallelCopy>(
        ParallelCopy::Terms{.to = &self->to_,
                            .from = &self->from_,
                            .source = kHere,
                            .plan = &self->plan_,
                            .stores = ParallelCopy::stores_for(self->to_.nbytes()),
                            .gate = self.get(),
                            .check_source = [] { return Status(); },
                            .on_end = [self](Status outcome) { self->finish(outcome); }},
        per_process<Workers>());
    self->copy_->start_attended();
  }

  void help(Instant deadline) override { copy_->attend(*this, deadline); }

 private:
  Layout to_, from_;
  Plan plan_;
  std::shared_ptr<ParallelCopy> copy_;
};

void copy_on_host(nb::handle dst, nb::handle src) {
  Loan loan;
  Layout to = loan.borrow(dst, {.writable = true}), from = loan.borrow(src, {});
  if (to.nbytes() != from.nbytes()) throw Error(Code::kOutOfRange, "the sizes of a copy differ");
  if (to.nbytes() == 0) return;
  auto copy = std::make_shared<LocalCopy>(std::move(to), std::move(from));
  LocalCopy::start(copy);
  await(*copy);
}

}  // namespace

void bind_slabs(nb::module_& module) {
  module.def("copy_on_host", copy_on_host);
  module.def("map_privately", map_privately);
  nb::class_<Handle<Segment>>(module, "Segment")
      .def("__init__", [](Handle<Segment>* self,
                          uint64_t nbytes) { new (self) Handle(Segment::create(nbytes)); })
      .def("fileno", [](const Handle<Segment>& self) { return self->memfd().get(); })
      .def("first", first_bytes);
}

}  // namespace ferry::python

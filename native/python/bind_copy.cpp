// A copy between two buffers of this process, on as many threads as pay.

#include "device/parallel_copy.hpp"
#include "python/buffer_ref.hpp"

namespace ferry::python {
namespace {

class LocalCopy final : public Operation {
 public:
  LocalCopy(Layout to, Layout from)
      : to_(std::move(to)), from_(std::make_shared<CopySource>(std::move(from))) {
    plan_.add({0, 0, to_.nbytes()});
  }

  static void start(const std::shared_ptr<LocalCopy>& self) {
    self->copy_ = std::make_shared<ParallelCopy>(
        ParallelCopy::Params{.to = &self->to_,
                             .from = self->from_,
                             .plan = &self->plan_,
                             .stores = ParallelCopy::stores_for(self->to_.nbytes()),
                             .gate = self.get(),
                             .check_source = [] { return Status(); },
                             .on_end = [self](Status outcome) { self->finish(outcome); }},
        per_process<Workers>());
    self->copy_->start_inline();
  }

  void progress(Instant deadline) override { copy_->run_inline(*this, deadline); }

 private:
  Status confirm() const override { return to_.check_in_place(); }

  Layout to_;
  std::shared_ptr<const CopySource> from_;
  Plan plan_;
  std::shared_ptr<ParallelCopy> copy_;
};

void copy_buffers(nb::handle dst, nb::handle src) {
  BufferRef buffer_ref;
  Layout to = buffer_ref.borrow(dst, {.writable = true}), from = buffer_ref.borrow(src, {});
  if (to.nbytes() != from.nbytes()) throw Error(Code::kOutOfRange, "the sizes of a copy differ");
  if (to.nbytes() == 0) return;
  to.require_disjoint();
  to.note_written({0, to.nbytes()});
  auto copy = std::make_shared<LocalCopy>(std::move(to), std::move(from));
  LocalCopy::start(copy);
  await(*copy);
}

}  // namespace

void bind_copy(nb::module_& module) { module.def("copy", copy_buffers, "dst"_a, "src"_a); }

}  // namespace ferry::python

#include "python/pending.hpp"

#include <nanobind/stl/vector.h>

#include "base/waker.hpp"

namespace ferry::python {

Pending::~Pending() {
  if (operation_.inherited() || !operation_.shared()) return;
  if (const auto& report = operation_->report(); report && is_users_) report->has_handle = false;
  done();
}

Pending Pending::share() const {
  Pending other(shared(), action_, subject_);
  other.is_users_ = false;
  return other;
}

bool Pending::done() {
  if (!operation_->done()) return false;
  if (buffer_ref_) std::exchange(buffer_ref_, nullptr)->reset();
  if (destination_) lost_writes_ = std::exchange(destination_, nullptr)->lost_writes;
  return true;
}

bool Pending::ends_within(nb::handle timeout) {
  Instant deadline = now() + timeout_from(timeout, kForever);
  if (!done()) wait_until(*operation_, deadline);
  BufferRef::collect();
  return done();
}

void Pending::wait(nb::handle timeout) {
  titled(action_, subject_, [&] {
    if (!ends_within(timeout))
      throw Error(Code::kTimeout, "the wait timed out, and the transfer is still running");
    operation_->mark_seen();
    if (!operation_->outcome().ok()) throw Error(operation_->outcome());
    if (lost_writes_) throw Error(storage_moved());
  });
}

bool Pending::cancel() {
  operation_->mark_seen();
  bool first = !done() && python::cancel(*operation_);
  done();
  return first;
}

void bind_operation(nb::module_& module) {
  using Tokens = Waker<uint64_t>;
  nb::class_<Handle<Tokens>>(module, "Waker")
      .def("__init__",
           [](Handle<Tokens>* self) { new (self) Handle<Tokens>(std::make_shared<Tokens>()); })
      .def("fileno", [](const Handle<Tokens>& self) { return self->fd(); })
      .def("take", [](const Handle<Tokens>& self) { return self->take(); })
      .def(
          "watch",
          [](const Handle<Tokens>& self, const Pending& pending, uint64_t token) {
            pending.operation().when_done([waker = std::weak_ptr(self.shared()), token] {
              if (auto alive = waker.lock()) alive->post(token);
            });
          },
          "pending"_a, "token"_a);

  nb::class_<Pending>(module, "Pending")
      .def("done", &Pending::done)
      .def("ends_within", &Pending::ends_within, "timeout"_a)
      .def("wait", &Pending::wait, "timeout"_a.none())
      .def("cancel", &Pending::cancel);
}

}  // namespace ferry::python

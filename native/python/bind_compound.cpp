#include <nanobind/stl/string.h>

#include "python/pending_compound.hpp"
#include "rma/transfer_engine.hpp"

namespace ferry::python {
namespace {

// What an error calls the operation.
const char* action_named(std::string_view verb) {
  if (verb == "read") return "read from";
  if (verb == "write") return "write to";
  return verb == "flush" ? "flush to" : "notification to";
}

// `reports_to` is the engine or the remote that raises a failure which nobody has seen, or None.
void make_compound(PendingCompound* self, const std::string& verb, std::string peer,
                   nb::handle reports_to, bool notifies) {
  auto compound = std::make_shared<CompoundOp>();
  if (!reports_to.is_none()) {
    compound->report_failure_to(
        nb::isinstance<Handle<Remote>>(reports_to)
            ? nb::cast<const Handle<Remote>&>(reports_to)->failures()
            : nb::cast<const Handle<TransferEngine>&>(reports_to)->context()->failures);
    compound->report()->notifies = notifies;
  }
  new (self) PendingCompound(compound, action_named(verb), std::move(peer));
}

nb::object start_part(PendingCompound& self, nb::callable start, bool decides) {
  auto pin = std::make_shared<Gate::Pin>(&self.compound());
  if (!*pin) return nb::none();
  nb::object started = start();
  self.compound().add(nb::cast<Pending&>(started).shared(), std::move(pin), decides);
  return started;
}

// The part ends the whole with its outcome, unless another try might find the owner anew.
nb::object start_attempt(PendingCompound& self, nb::callable start) {
  nb::object started = start_part(self, std::move(start), false);
  if (started.is_none()) return started;
  const std::shared_ptr<Operation>& part = nb::cast<Pending&>(started).shared();
  part->when_done([whole = self.shared(), part] {
    Code code = part->outcome().code;
    if (code != Code::kStale && code != Code::kPeerLost && code != Code::kOwnerGone)
      whole->finish(part->outcome());
  });
  return started;
}

}  // namespace

void bind_compound(nb::module_& module) {
  nb::class_<PendingCompound, Pending>(module, "CompoundOp")
      .def("__init__", make_compound, "verb"_a, "peer"_a, "reports_to"_a.none() = nb::none(),
           "notifies"_a = false)
      .def("share", [](const PendingCompound& self) { return PendingCompound(self.share()); })
      .def("start_part", start_part, "start"_a, "decides"_a = true)
      .def("start_attempt", start_attempt, "start"_a)
      .def("may_land_for",
           [](const PendingCompound& self) {
             return std::max(to_seconds(self.compound().lands_until() - now()), 0.0);
           })
      .def(
          "seal",
          [](PendingCompound& self, uint16_t code, std::string cause) {
            self.compound().seal({static_cast<Code>(code % kCodeCount), std::move(cause)});
          },
          "code"_a = 0, "cause"_a = "");
}

}  // namespace ferry::python

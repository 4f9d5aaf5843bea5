#include <nanobind/stl/string.h>

#include "python/pending.hpp"
#include "rma/transfer_engine.hpp"

namespace ferry::python {
namespace {

// Several operations as one. It is done only when none of them touches memory any more.
class CompoundOp final : public Operation, public std::enable_shared_from_this<CompoundOp> {
 public:
  // Call it under a pin. Ending the whole cancels the part. If the part `decides`, its failure ends
  // the whole.
  void add(const std::shared_ptr<Operation>& part, std::shared_ptr<Pin> pin, bool decides) {
    timings_.begin();
    part->mark_seen();
    {
      std::lock_guard lock(mutex_);
      parts_.push_back(part);
    }
    ++unfinished_;
    part->when_done([self = shared_from_this(), part, pin, decides]() mutable {
      self->count_down(decides ? part->outcome() : Status{});
      pin.reset();
    });
    if (closed()) cancel_parts();
  }

  // No more parts will come. With a failure, the whole ends now.
  void seal(Status outcome) { count_down(std::move(outcome)); }

  void progress(Instant deadline) override {
    if (closed()) cancel_parts();
    for (const auto& part : parts()) {
      if (!part->done() && now() < deadline) part->progress(deadline);
    }
  }

  const Timings* timings() const override { return &timings_; }

 private:
  std::vector<std::shared_ptr<Operation>> parts() {
    std::lock_guard lock(mutex_);
    return parts_;
  }

  void count_down(Status outcome) {
    if (outcome.ok() && --unfinished_ > 0) return;
    finish(std::move(outcome));
    cancel_parts();
  }

  void cancel_parts() {
    for (const auto& part : parts()) {
      part->finish({Code::kCancelled, "its batch has ended"});
      if (auto* inner = dynamic_cast<CompoundOp*>(part.get())) inner->cancel_parts();
    }
  }

  void settle() override {
    timings_.end();
    std::vector<std::shared_ptr<Operation>> ended;
    std::lock_guard lock(mutex_);
    ended.swap(parts_);
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<Operation>> parts_;
  std::atomic<size_t> unfinished_{1};  // The parts that are under way, and the seal.
  Timings timings_;
};

struct PendingCompound : Pending {
  using Pending::Pending;
  CompoundOp& compound() const { return static_cast<CompoundOp&>(operation()); }
};

void make_compound(PendingCompound* self, const Handle<TransferEngine>& engine, bool writes,
                   bool in_background, std::string peer) {
  auto compound = std::make_shared<CompoundOp>();
  if (writes && in_background) compound->report_failure_to(engine->context()->failures);
  new (self) PendingCompound(compound, writes ? "write to" : "read from", std::move(peer));
}

// The pin is taken first, so that no part can start after a cancel has returned.
nb::object start_part(PendingCompound& self, nb::callable start, bool decides) {
  auto pin = std::make_shared<Gate::Pin>(&self.compound());
  if (!*pin) return nb::none();
  nb::object started = start();
  self.compound().add(nb::cast<Pending&>(started).shared(), std::move(pin), decides);
  return started;
}

}  // namespace

void bind_compound(nb::module_& module) {
  nb::class_<PendingCompound, Pending>(module, "CompoundOp")
      .def("__init__", make_compound, "engine"_a, "writes"_a, "in_background"_a, "peer"_a)
      .def("start_part", start_part, "start"_a, "decides"_a = true)
      .def(
          "seal",
          [](PendingCompound& self, uint16_t code, std::string cause) {
            self.compound().seal({static_cast<Code>(code % kCodeCount), std::move(cause)});
          },
          "code"_a = 0, "cause"_a = "");
}

}  // namespace ferry::python

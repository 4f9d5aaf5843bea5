// Counters, timings and the log.

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "base/log.hpp"
#include "base/metrics.hpp"
#include "python/pending.hpp"

namespace ferry::python {
namespace {

// Never released, since a record may be on its way until the very end.
PyObject* log_function = nullptr;

void log_in_python(Level level, const std::string& message) {
  surviving_exit([&] {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject* result =
        PyObject_CallFunction(log_function, "iy", static_cast<int>(level), message.c_str());
    result ? Py_DecRef(result) : PyErr_WriteUnraisable(log_function);
    PyGILState_Release(gil);
  });
}

nb::list rows_of(const Metrics::Snapshot& snapshot) {
  nb::list rows;
  for (const auto& [labels, values] : snapshot) rows.append(nb::make_tuple(labels, values));
  return rows;
}

std::optional<std::pair<double, double>> timings_of(const Pending& pending) {
  const Timings* timings = pending.operation().done() ? pending.operation().timings() : nullptr;
  if (timings == nullptr) return std::nullopt;
  Instant began = timings->began.load() == Instant{} ? timings->ended : timings->began.load();
  return std::pair(to_seconds(began - timings->started), to_seconds(timings->ended - began));
}

}  // namespace

void bind_metrics(nb::module_& module) {
  module.attr("LATENCY_BUCKETS") = Series::kBuckets;
  nb::class_<Handle<Series>>(module, "Series")
      .def(
          "record",
          [](const Handle<Series>& self, uint16_t code, uint64_t nbytes, double seconds) {
            self->record(static_cast<Code>(code % kCodeCount), nbytes, from_seconds(seconds));
          },
          "code"_a, "nbytes"_a, "seconds"_a);
  nb::class_<Handle<Metrics>>(module, "Metrics")
      .def(
          "series",
          [](const Handle<Metrics>& self, Metrics::Labels labels) {
            return Handle(std::shared_ptr<Series>(self.shared(), &self->series(std::move(labels))));
          },
          "labels"_a)
      .def("rows", [](const Handle<Metrics>& self) {
        Metrics::Snapshot snapshot;
        self->add_to(snapshot);
        return rows_of(snapshot);
      });
  module.def("all_metric_rows", [] { return rows_of(Metrics::snapshot_all()); });
  module.def("timings_of", timings_of, "transfer"_a);
  module.def(
      "start_log",
      [](nb::callable function) {
        log_function = function.release().ptr();
        set_log_sink(log_in_python);
      },
      "function"_a);
  module.def("stop_log", [] { without_gil([] { set_log_sink(nullptr); }); });
}

}  // namespace ferry::python

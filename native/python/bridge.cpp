#include "python/bridge.hpp"

#include <algorithm>

namespace ferry::python {
namespace {

// Indexed by `Code`. Never released, since errors can be raised until the very end.
PyObject* error_types = nullptr;

void raise_in_python(const std::exception_ptr& failure, void*) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    PyObject* type = PyTuple_GetItem(error_types, static_cast<int>(error.code()));
    if (error.status().number == 0) return PyErr_SetString(type, error.what());
    PyErr_SetObject(type, nb::make_tuple(error.status().number, error.what()).ptr());
  }
}

}  // namespace

Duration timeout_from(nb::handle seconds, Duration otherwise) {
  if (seconds.is_none()) return otherwise;
  double value = PyFloat_AsDouble(seconds.ptr());
  if (value == -1 && PyErr_Occurred()) throw nb::python_error();
  if (!(value >= 0)) throw Error(Code::kInvalid, "a timeout is a number of seconds, 0 or more");
  return from_seconds(value);
}

bool progress_and_wait(Operation& operation, Instant deadline) {
  Instant pause = std::min(deadline, now() + kSignalCheck);
  operation.progress(pause);
  if (!operation.wait_until(pause)) return false;
  // Work that was left to its waiter has to notice a cancel, and let go of what it holds.
  if (!operation.outcome().ok()) operation.progress(pause);
  return true;
}

bool wait_until(Operation& operation, Instant deadline) {
  while (true) {
    bool done = false;
    without_gil([&] { done = progress_and_wait(operation, deadline); });
    if (done) return true;
    if (PyErr_CheckSignals() != 0) {
      nb::python_error interrupt;
      cancel(operation);
      throw interrupt;
    }
    if (now() >= deadline) return false;
  }
}

void await(Operation& operation) {
  wait_until(operation, now() + kForever);
  require(operation.outcome());
}

void await_ends(const std::vector<std::shared_ptr<Operation>>& operations) {
  for (const auto& operation : operations) wait_until(*operation, now() + kForever);
}

bool cancel(Operation& operation) {
  bool first = false;
  operation.mark_seen();
  without_gil([&] {
    first = operation.finish({Code::kCancelled, "it was cancelled"});
    while (!progress_and_wait(operation, now() + kForever)) {
    }
  });
  return first;
}

void bind_errors(nb::module_& module) {
  module.def(
      "set_error_types", [](nb::tuple types) { error_types = types.release().ptr(); }, "types"_a);
  nb::register_exception_translator(raise_in_python);
}

}  // namespace ferry::python

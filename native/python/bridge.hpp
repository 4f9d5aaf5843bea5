#pragma once

// What every binding needs: the GIL, Ctrl-C, fork and errors.

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>
#include <memory>

#include "base/gate.hpp"
#include "base/unique_fd.hpp"

namespace ferry::python {

namespace nb = nanobind;
using namespace nb::literals;

// How long a wait may go without a look at Ctrl-C.
inline constexpr Duration kSignalCheck = std::chrono::milliseconds(50);

// For a C API call that may take the GIL. At exit the interpreter ends daemon threads there by
// unwinding them, which would run our destructors without the GIL, so such a thread sleeps instead.
template <class Call>
auto surviving_exit(Call&& call) {
  try {
    return call();
  } catch (...) {
    while (true) pause();
  }
}

template <class Work>
void without_gil(Work&& work) {
  PyThreadState* thread = PyEval_SaveThread();
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  surviving_exit([thread] { PyEval_RestoreThread(thread); });
  if (failure) std::rethrow_exception(failure);
}

// For a part of the work of `without_gil` that needs the GIL after all.
template <class Work>
void with_gil(Work&& work) {
  struct Held {
    PyGILState_STATE state = surviving_exit(PyGILState_Ensure);
    ~Held() { PyGILState_Release(state); }
  } held;
  work();
}

// Python's reference to a native object. In a forked child it throws when used and leaks when
// dropped.
template <class T>
class Handle {
 public:
  explicit Handle(std::shared_ptr<T> object) : object_(std::move(object)) {}
  Handle(Handle&&) = default;
  ~Handle() {
    if (inherited()) new (abandoned_) std::shared_ptr<T>(std::move(object_));
  }

  bool inherited() const { return generation_.inherited(); }

  const std::shared_ptr<T>& shared() const {
    if (inherited()) {
      throw Error(Code::kClosed,
                  "this object was inherited through fork: make a new Engine in the child");
    }
    return object_;
  }
  T* operator->() const { return shared().get(); }
  T& operator*() const { return *shared(); }

 private:
  ForkGeneration generation_;
  std::shared_ptr<T> object_;
  alignas(std::shared_ptr<T>) char abandoned_[sizeof(std::shared_ptr<T>)] = {};
};

// Puts what was being done, and with whom, before the cause of any error.
template <class Work>
auto titled(const char* action, const std::string& subject, Work&& work) {
  try {
    return work();
  } catch (const Error& error) {
    Status status = error.status();
    status.cause = action + (" " + subject) + " failed: " + status.cause;
    throw Error(std::move(status));
  }
}

inline nb::bytes as_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }
inline std::string as_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// A writable memoryview that keeps nothing alive.
inline nb::object view_of_memory(void* start, size_t nbytes) {
  static char nowhere;
  PyObject* view =
      PyMemoryView_FromMemory(nbytes ? static_cast<char*>(start) : &nowhere, nbytes, PyBUF_WRITE);
  if (view == nullptr) throw nb::python_error();
  return nb::steal(view);
}

inline int64_t offset_from(nb::handle number) {
  // Clamped, so that a huge number is out of range like any other.
  Py_ssize_t offset = PyNumber_AsSsize_t(number.ptr(), nullptr);
  if (offset == -1 && PyErr_Occurred()) throw nb::python_error();
  return offset;
}

// None means `otherwise`.
Duration timeout_from(nb::handle seconds, Duration otherwise);

// One stretch of a wait, short enough for Ctrl-C. Call it without the GIL.
bool progress_and_wait(Operation& operation, Instant deadline);
// Waits without the GIL, and says whether the operation is done. Ctrl-C cancels it and is raised.
bool wait_until(Operation& operation, Instant deadline);
// Waits for the end, and throws unless it was a success.
void await(Operation& operation);
// Waits for the end of each, whatever its outcome.
void await_ends(const std::vector<std::shared_ptr<Operation>>& operations);
// Returns once the operation is done, and says whether this call ended it.
bool cancel(Operation& operation);

void bind_errors(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_torch(nb::module_& module);
void bind_copy(nb::module_& module);
void bind_boxes(nb::module_& module);
void bind_board(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_transports(nb::module_& module);
void bind_rdma(nb::module_& module);
void bind_ucx(nb::module_& module);
void bind_operation(nb::module_& module);
void bind_metrics(nb::module_& module);
void bind_remote(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_messaging(nb::module_& module);
void bind_exchange(nb::module_& module);
void bind_channel_manager(nb::module_& module);
void bind_storage(nb::module_& module);
void bind_slabs(nb::module_& module);
void bind_collectives(nb::module_& module);
void bind_rounds(nb::module_& module);
void bind_compound(nb::module_& module);
void bind_batches(nb::module_& module);

}  // namespace ferry::python

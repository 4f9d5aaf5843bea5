#include "python/loan.hpp"

#include <atomic>
#include <cstring>

namespace ferry::python {
namespace {

// Never released.
struct {
  PyObject* view_of = nullptr;
  PyObject* ndarray = nullptr;
  PyObject* dtype_name = nullptr;
  PyObject* last_plain_dtype = nullptr;
} known;

struct Ended {
  std::mutex mutex;
  std::vector<Loan*> loans;
};

std::atomic<bool> any_ended{false};

[[noreturn]] void throw_read_only() { throw Error(Code::kInvalid, "the destination is read-only"); }

// Its format need not be asked for, which NumPy would spell out anew for each export.
bool is_plain_ndarray(nb::handle object) {
  if (object.type().ptr() != known.ndarray) return false;
  nb::object dtype = nb::getattr(object, nb::handle(known.dtype_name));
  if (dtype.ptr() == known.last_plain_dtype) return true;
  if (nb::cast<bool>(dtype.attr("hasobject"))) return false;
  Py_XSETREF(known.last_plain_dtype, dtype.release().ptr());
  return true;
}

}  // namespace

void Loan::set_viewer(nb::object view_of) {
  known.view_of = view_of.release().ptr();
  known.ndarray = nb::object(nb::module_::import_("numpy").attr("ndarray")).release().ptr();
  known.dtype_name = PyUnicode_InternFromString("dtype");
}

Loan::~Loan() {
  PyBuffer_Release(&first_view_);
  for (Py_buffer& view : further_views_) PyBuffer_Release(&view);
}

Py_buffer* Loan::export_buffer(nb::handle object, int flags) {
  Py_buffer& view = first_view_.obj == nullptr ? first_view_ : further_views_.emplace_front();
  if (PyObject_GetBuffer(object.ptr(), &view, flags) == 0) return &view;
  view.obj = nullptr;
  return nullptr;
}

Layout Loan::borrow(nb::handle buffers, Terms terms) {
  Layout layout;
  if (PyList_Check(buffers.ptr()) || PyTuple_Check(buffers.ptr())) {
    for (nb::handle buffer : nb::tuple(buffers)) layout.append(borrow_one(buffer, terms));
  } else {
    layout.append(borrow_one(buffers, terms));
  }
  if (producers_.empty()) return layout;
  std::shared_ptr<Operation> ready;
  without_gil([&] { ready = after_queued_work(std::exchange(producers_, {})); });
  if (terms.ready != nullptr) {
    *terms.ready = std::move(ready);
  } else if (ready) {
    await(*ready);
  }
  return layout;
}

Span Loan::borrow_one(nb::handle object, Terms terms) {
  Py_buffer* view = nullptr;
  if (PyObject_CheckBuffer(object.ptr())) {
    view = export_buffer(object, is_plain_ndarray(object) ? PyBUF_STRIDED_RO : PyBUF_RECORDS_RO);
  }
  // "O" may mean Python objects, whose bytes must not travel.
  if (view == nullptr || (view->format != nullptr && std::strchr(view->format, 'O'))) {
    PyErr_Clear();
    return borrow_described(object, terms);
  }
  if (terms.writable && view->readonly) throw_read_only();
  if (view->strides == nullptr || PyBuffer_IsContiguous(view, 'C'))
    return Span::contiguous(view->buf, view->len);
  std::vector<Axis> axes;
  for (int i = 0; i < view->ndim; ++i)
    axes.push_back({static_cast<uint64_t>(view->shape[i]), view->strides[i]});
  return Span::strided(view->buf, view->itemsize, axes);
}

Span Loan::borrow_described(nb::handle object, Terms terms) {
  nb::object view = nb::steal(surviving_exit([&] {
    return PyObject_CallFunctionObjArgs(known.view_of, object.ptr(),
                                        terms.lasting ? Py_True : Py_False, nullptr);
  }));
  if (!view.is_valid()) throw nb::python_error();
  keepers_.push_back(view);
  if (terms.writable && nb::cast<bool>(view.attr("readonly"))) throw_read_only();
  nb::tuple shape(view.attr("shape")), strides(view.attr("strides"));
  std::vector<Axis> axes;
  for (size_t i = 0; i < shape.size(); ++i) {
    axes.push_back({nb::cast<uint64_t>(shape[i]), nb::cast<int64_t>(strides[i])});
  }
  Span span = Span::strided(reinterpret_cast<void*>(nb::cast<uintptr_t>(view.attr("address"))),
                            nb::cast<uint64_t>(view.attr("itemsize")), axes);
  nb::object residence = view.attr("residence");
  if (residence.is_none()) {
    span.raw = nb::cast<bool>(view.attr("raw"));
    return span;
  }
  span.device = {static_cast<Device::Kind>(nb::cast<int32_t>(residence[0])),
                 nb::cast<int32_t>(residence[1])};
  if (span.nbytes > 0) producers_.insert({span.device, nb::cast<uint64_t>(residence[2])});
  return span;
}

void Loan::end_after(Gate& gate, std::unique_ptr<Loan> loan) {
  gate.when_done([loan = loan.release()] {
    Ended& ended = per_process<Ended>();
    std::lock_guard lock(ended.mutex);
    ended.loans.push_back(loan);
    any_ended = true;
  });
}

void Loan::collect() {
  if (!any_ended.load(std::memory_order_relaxed) || !any_ended.exchange(false)) return;
  Ended& ended = per_process<Ended>();
  std::unique_lock lock(ended.mutex);
  std::vector<Loan*> loans = std::exchange(ended.loans, {});
  lock.unlock();
  for (Loan* loan : loans) delete loan;
}

}  // namespace ferry::python

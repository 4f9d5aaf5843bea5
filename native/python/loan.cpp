#include "python/loan.hpp"

#include <nanobind/ndarray.h>

#include <atomic>
#include <cstring>

#include "memory/allocate.hpp"

namespace ferry::python {
namespace {

// Turns what the buffer protocol cannot describe into a `View`. Never released.
PyObject* view_of = nullptr;

struct Ended {
  std::mutex mutex;
  std::vector<Loan*> loans;
};

std::atomic<bool> any_ended{false};

[[noreturn]] void throw_read_only() { throw Error(Code::kInvalid, "the destination is read-only"); }

template <class Allocate>
auto new_bytes(Allocate allocate, uint64_t nbytes) {
  using Block = std::shared_ptr<std::byte>;
  auto block = std::make_unique<Block>();
  without_gil([&] { *block = allocate(nbytes); });
  void* data = block->get();
  nb::capsule owner(block.release(), [](void* held) noexcept { delete static_cast<Block*>(held); });
  return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(data, {nbytes}, owner);
}

template <class Array>
nb::object describe_dlpack(const Array& array, bool readonly) {
  nb::list shape, strides;
  for (size_t i = 0; i < array.ndim(); ++i) {
    shape.append(array.shape(i));
    strides.append(array.stride(i));
  }
  nb::capsule keeper(new Array(array),
                     [](void* held) noexcept { delete static_cast<Array*>(held); });
  nb::dlpack::dtype type = array.dtype();
  return nb::make_tuple(reinterpret_cast<uintptr_t>(array.data()), nb::tuple(shape),
                        nb::tuple(strides), nb::make_tuple(type.code, type.bits, type.lanes),
                        readonly, keeper);
}

}  // namespace

Loan::~Loan() {
  for (Py_buffer& view : views_) PyBuffer_Release(&view);
}

Py_buffer* Loan::export_buffer(nb::handle object, int flags) {
  Py_buffer& view = views_.emplace_front();
  if (PyObject_GetBuffer(object.ptr(), &view, flags) == 0) return &view;
  views_.pop_front();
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
  Py_buffer* view =
      PyObject_CheckBuffer(object.ptr()) ? export_buffer(object, PyBUF_RECORDS_RO) : nullptr;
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
    return PyObject_CallFunctionObjArgs(view_of, object.ptr(), terms.lasting ? Py_True : Py_False,
                                        nullptr);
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

void bind_memory(nb::module_& module) {
  module.def("set_viewer", [](nb::object viewer) { view_of = viewer.release().ptr(); });
  module.def("allocate_shared", [](uint64_t nbytes) { return new_bytes(allocate_shared, nbytes); });
  module.def("allocate_private",
             [](uint64_t nbytes) { return new_bytes(allocate_private, nbytes); });
  module.def("trim_private_pool", [] { without_gil(trim_private_pool); });
  module.def("import_dlpack", [](nb::handle object) {
    if (nb::ndarray<> array; nb::try_cast(object, array, false))
      return describe_dlpack(array, false);
    if (nb::ndarray<nb::ro> array; nb::try_cast(object, array, false))
      return describe_dlpack(array, true);
    throw Error(Code::kInvalid, "the object could not be exported through DLPack");
  });
}

}  // namespace ferry::python

#include "python/integers.hpp"

#include <cstring>
#include <string_view>

namespace ferry::python {
namespace {

template <class T>
void widen_items(const Py_buffer& view, uint64_t* out) {
  for (Py_ssize_t i = 0; i < view.shape[0]; ++i) {
    T item;
    std::memcpy(&item, static_cast<const char*>(view.buf) + i * view.strides[0], sizeof item);
    out[i] = item;
  }
}

uint64_t integer_from(nb::handle number, const char* what) {
  try {
    return offset_from(number);
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  std::string cause =
      std::string(what) + " must be integers, not " + Py_TYPE(number.ptr())->tp_name;
  throw nb::type_error(cause.c_str());
}

}  // namespace

Integers::Integers(nb::handle numbers, const char* what) {
  PyObject* object = numbers.ptr();
  bool is_list = PyList_Check(object) || PyTuple_Check(object);
  if (!is_list && try_array(numbers, what)) return;
  if (!is_list && (!PySequence_Check(object) || PySequence_Size(object) < 0)) {
    PyErr_Clear();
    scalar_ = true;
    *resize(1) = integer_from(numbers, what);
    return;
  }
  // A tuple cannot change while its items run their `__index__`.
  nb::tuple items(numbers);
  uint64_t* out = resize(items.size());
  for (nb::handle item : items) *out++ = integer_from(item, what);
}

uint64_t* Integers::resize(size_t size) {
  if ((size_ = size) == 1) return &first_;
  many_.resize(size);
  return many_.data();
}

// The usual types of array are read at once, and the rest item by item.
bool Integers::try_array(nb::handle numbers, const char* what) {
  Py_buffer view;
  if (!PyObject_CheckBuffer(numbers.ptr())) return false;
  if (PyObject_GetBuffer(numbers.ptr(), &view, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return false;
  }
  std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> held(&view, PyBuffer_Release);
  if (view.ndim > 1) throw Error(Code::kInvalid, std::string(what) + " must be a flat list");
  std::string_view format = view.format ? view.format : "";
  if (view.ndim == 0 || view.strides == nullptr || format.size() != 1) return false;
  if (format == "i") {
    widen_items<int32_t>(view, resize(view.shape[0]));
  } else if (view.itemsize == 8 && format.find_first_of("lLqQ") == 0) {
    widen_items<uint64_t>(view, resize(view.shape[0]));
  } else {
    return false;
  }
  return true;
}

}  // namespace ferry::python

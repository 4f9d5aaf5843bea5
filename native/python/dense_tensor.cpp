#include "python/dense_tensor.hpp"

namespace ferry::python {
namespace {

// These Python references are never released.
struct TorchNames {
  static nb::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

  nb::handle torch = intern("torch"), tensor = intern("Tensor"), is_cpu = intern("is_cpu"),
             is_contiguous = intern("is_contiguous"), is_conj = intern("is_conj"),
             is_neg = intern("is_neg"), is_quantized = intern("is_quantized"),
             dtype = intern("dtype"), shape = intern("shape"), nbytes = intern("nbytes"),
             untyped_storage = intern("untyped_storage"), data_ptr = intern("data_ptr");
  nb::handle tensor_type;  // Null until torch has been imported.
};

TorchNames& torch_names() {
  static TorchNames names;
  return names;
}

bool is_plain_tensor(nb::handle object) {
  TorchNames& names = torch_names();
  if (!names.tensor_type) {
    nb::handle torch = PyDict_GetItem(PyImport_GetModuleDict(), names.torch.ptr());
    if (torch) names.tensor_type = nb::getattr(torch, names.tensor, nb::handle()).release();
  }
  return object.type().is(names.tensor_type);
}

}  // namespace

DenseTensor::DenseTensor(nb::handle object) {
  try {
    if (is_plain_tensor(object)) describe(object);
  } catch (const nb::python_error& error) {
    // A sparse, nested or wrapped tensor has no shape or no storage.
    if (!error.matches(PyExc_Exception)) throw;
    hold_.reset();
  }
}

void DenseTensor::describe(nb::handle tensor) {
  const TorchNames& names = torch_names();
  auto is_true = [](nb::object answer) { return answer.is(Py_True); };
  if (!is_true(tensor.attr(names.is_cpu)) || is_true(tensor.attr(names.is_quantized)) ||
      !is_true(tensor.attr(names.is_contiguous)()) || is_true(tensor.attr(names.is_conj)()) ||
      is_true(tensor.attr(names.is_neg)())) {
    return;
  }
  dtype_ = tensor.attr(names.dtype);
  shape_ = tensor.attr(names.shape);
  auto nbytes = nb::cast<uint64_t>(tensor.attr(names.nbytes));
  // Asking for the address gives a lazy clone its own memory.
  auto address = nb::cast<uintptr_t>(tensor.attr(names.data_ptr)());
  nb::object storage = tensor.attr(names.untyped_storage)();
  if (address == 0 || !StorageHold::is_anonymous(storage)) return;
  StorageHold& hold = hold_.emplace(storage, true);
  if (address < hold.address() || address - hold.address() + nbytes > hold.nbytes())
    return hold_.reset();
  bytes_ = {reinterpret_cast<std::byte*>(address), nbytes};
}

}  // namespace ferry::python

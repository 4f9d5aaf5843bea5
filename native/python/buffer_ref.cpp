#include "python/buffer_ref.hpp"

#include <array>
#include <atomic>
#include <cstring>
#include <unordered_set>

#include "python/arrays.hpp"
#include "python/held_arrays.hpp"

namespace ferry::python {
namespace {

// The start of PyArrayObject, which is part of NumPy's stable ABI.
struct NumpyArray {
  PyObject head;
  char* data;
  int ndim;
  Py_ssize_t *shape, *strides;
  PyObject *base, *dtype;
  int flags;

  bool owns_data() const { return flags & 4; }
};

// These Python references are never released.
struct {
  PyObject* view_of = nullptr;
  PyObject* type_name = nullptr;
  PyTypeObject* ndarray = nullptr;
  PyTypeObject* own_memory = nullptr;  // What the arrays of `bytes_held_by` rest on.
} known;

struct Ended {
  std::mutex mutex;
  std::vector<BufferRef::Shared> loans;
};

std::atomic<bool> any_ended{false};

[[noreturn]] void throw_read_only() { throw Error(Code::kInvalid, "the destination is read-only"); }

// Equal names have one address. Takes None for plain bytes.
const std::string* interned(nb::handle name) {
  static auto* names = new std::unordered_set<std::string>();
  return name.is_none() ? nullptr : &*names->emplace(nb::str(name).c_str()).first;
}

nb::handle held_boxes_type() {
  static nb::handle type = nb::type<HeldBoxes>();
  return type;
}

nb::object call_python(PyObject* function, nb::handle argument) {
  nb::object result =
      nb::steal(surviving_exit([&] { return PyObject_CallOneArg(function, argument.ptr()); }));
  if (!result.is_valid()) throw nb::python_error();
  return result;
}

// Throws for a NumPy dtype that holds pointers.
const std::string* name_of_type(nb::handle dtype) {
  static std::array<std::pair<PyObject*, const std::string*>, 16> recent{};
  static size_t misses = 0;
  for (const auto& [type, name] : recent) {
    if (type == dtype.ptr()) return name;
  }
  const std::string* name = interned(call_python(known.type_name, dtype));
  auto& slot = recent[misses++ % recent.size()];
  Py_XDECREF(std::exchange(slot, {dtype.inc_ref().ptr(), name}).first);
  return name;
}

}  // namespace

void BufferRef::set_viewer(nb::object view_of, nb::object type_name) {
  known.view_of = view_of.release().ptr();
  known.type_name = type_name.release().ptr();
  nb::object ndarray = nb::module_::import_("numpy").attr("ndarray");
  known.ndarray = reinterpret_cast<PyTypeObject*>(ndarray.release().ptr());
  static std::byte sample;
  nb::object array = nb::cast(bytes_held_by(0, &sample, 1));
  known.own_memory = Py_TYPE(memory_owner(array).ptr());
}

nb::handle BufferRef::memory_owner(nb::handle buffer) {
  for (PyObject* object = buffer.ptr(); object != nullptr;) {
    PyTypeObject* type = Py_TYPE(object);
    if (type == known.own_memory || type == &PyBytes_Type || type == &PyByteArray_Type) break;
    if (type == &PyMemoryView_Type) {
      object = PyMemoryView_GET_BASE(object);
    } else if (PyObject_TypeCheck(object, known.ndarray)) {
      auto* array = reinterpret_cast<NumpyArray*>(object);
      if (array->owns_data()) break;
      if (array->base == nullptr) return object;
      object = array->base;
    } else {
      return object;
    }
  }
  return {};
}

BufferRef::~BufferRef() {
  // Releasing a buffer can run Python, which may reuse its memory for another message.
  first_sent_.reset();
  first_received_.reset();
  further_messages_.clear();
  if (auto destination = std::move(destination_))
    destination->lost_writes = std::ranges::any_of(holds_, &StorageHold::lost_writes);
  PyBuffer_Release(&first_view_);
  for (Py_buffer& view : further_views_) PyBuffer_Release(&view);
}

Py_buffer* BufferRef::export_buffer(nb::handle object, int flags) {
  Py_buffer& view = first_view_.obj == nullptr ? first_view_ : further_views_.emplace_front();
  if (PyObject_GetBuffer(object.ptr(), &view, flags) == 0) return &view;
  view.obj = nullptr;
  return nullptr;
}

Layout BufferRef::borrow(nb::handle buffers, Params params) {
  Layout layout;
  if (PyList_Check(buffers.ptr()) || PyTuple_Check(buffers.ptr())) {
    for (nb::handle buffer : nb::tuple(buffers)) layout.append(borrow_one(buffer, params));
  } else if (buffers.type().is(held_boxes_type())) {
    layout = borrow_boxes(buffers, params);
  } else {
    layout.append(borrow_one(buffers, params));
  }
  if (user_streams_.empty()) return layout;
  std::shared_ptr<Operation> ready;
  without_gil([&] { ready = after_queued_work(std::exchange(user_streams_, {}), params.timeout); });
  if (params.ready != nullptr) {
    *params.ready = std::move(ready);
  } else if (ready) {
    await(*ready);
  }
  return layout;
}

nb::object BufferRef::array_or_view(nb::handle object) {
  return Py_TYPE(object.ptr()) == known.ndarray ? nb::borrow(object)
                                                : call_python(known.view_of, object);
}

Layout BufferRef::borrow_boxes(nb::handle object, Params params) {
  const auto& boxes = nb::cast<const HeldBoxes&>(object);
  auto& arrays = nb::cast<HeldArrays&>(boxes.arrays);
  keep_alive(boxes.arrays);
  Layout layout;
  layout.reserve(boxes.table.shape(0));
  for (size_t i = 0; i < boxes.table.shape(0); ++i) {
    layout.append(arrays.box(row_of(boxes.table, i)));
    if (params.writable) arrays.note_written(boxes.table(i, 0));
  }
  user_streams_.insert(arrays.user_streams().begin(), arrays.user_streams().end());
  return layout;
}

// The common buffers are described here, and the rest by `view_of`.
Span BufferRef::borrow_one(nb::handle object, Params params) {
  PyTypeObject* type = Py_TYPE(object.ptr());
  bool is_array = type == known.ndarray;
  bool is_bytes = type == &PyBytes_Type || type == &PyByteArray_Type ||
                  (type == &PyMemoryView_Type &&
                   std::strcmp(PyMemoryView_GET_BUFFER(object.ptr())->format, "B") == 0);
  if (!is_array && !is_bytes) return borrow_described(object, params);
  const std::string* dtype =
      is_array ? name_of_type(reinterpret_cast<NumpyArray*>(object.ptr())->dtype) : nullptr;
  Py_buffer* view = export_buffer(object, PyBUF_STRIDED_RO);
  if (view == nullptr || memory_owner(object)) {
    PyErr_Clear();
    return borrow_described(object, params);
  }
  if (params.writable && view->readonly) throw_read_only();
  Span span = Span::contiguous(view->buf, view->len);
  if (view->strides != nullptr && !PyBuffer_IsContiguous(view, 'C')) {
    std::vector<Axis> axes;
    for (int i = 0; i < view->ndim; ++i)
      axes.push_back({static_cast<uint64_t>(view->shape[i]), view->strides[i]});
    span = Span::strided(view->buf, view->itemsize, axes);
  }
  span.dtype = dtype;
  return span;
}

Span BufferRef::borrow_described(nb::handle object, Params params) {
  nb::object view = call_python(known.view_of, object);
  keepers_.push_back(view.attr("keeper"));
  if (params.writable && nb::cast<bool>(view.attr("readonly"))) throw_read_only();
  nb::tuple shape(view.attr("shape")), strides(view.attr("strides"));
  std::vector<Axis> axes;
  for (size_t i = 0; i < shape.size(); ++i) {
    axes.push_back({nb::cast<uint64_t>(shape[i]), nb::cast<int64_t>(strides[i])});
  }
  Span span = Span::strided(reinterpret_cast<void*>(nb::cast<uintptr_t>(view.attr("address"))),
                            nb::cast<uint64_t>(view.attr("itemsize")), axes);
  span.dtype = name_of_type(view.attr("spec").attr("dtype"));
  if (nb::object held = view.attr("hold"); !held.is_none()) {
    StorageHold& hold = *holds_.emplace_back(nb::cast<StorageHold*>(held));
    keepers_.push_back(std::move(held));
    if (params.writable) {
      hold.expect_writes();
      writes_tensors_ = true;
      span.moved = &hold.moved();
      // A detached tensor has the same counter, and nobody else can take it away.
      span.version =
          version_counter_of(keepers_.emplace_back(view.attr("tensor").attr("detach")()));
    }
  }
  nb::object placement = view.attr("placement");
  if (placement.is_none()) {
    span.raw = nb::cast<bool>(view.attr("may_fault"));
    return span;
  }
  span.device = {static_cast<Device::Kind>(nb::cast<int32_t>(placement[0])),
                 nb::cast<int32_t>(placement[1])};
  for (nb::object stream : {placement[2], placement[3]}) {
    if (span.nbytes > 0 && !stream.is_none())
      user_streams_.insert({span.device, nb::cast<uint64_t>(stream)});
  }
  return span;
}

void BufferRef::on_move(std::function<void()> listener) {
  if (holds_.empty()) return;
  on_move_ = std::make_shared<std::function<void()>>(std::move(listener));
  for (StorageHold* hold : holds_) {
    if (hold->moved()) throw Error(storage_moved());
    hold->on_move(on_move_);
  }
}

void BufferRef::use_for_message(const Layout& layout, bool receives) {
  if (layout.nbytes() == 0) return;
  std::optional<MessageBuffer>& first = receives ? first_received_ : first_sent_;
  first ? further_messages_.emplace_front(layout, receives, this)
        : first.emplace(layout, receives, this);
}

std::shared_ptr<BufferRef::Destination> BufferRef::share_destination() {
  if (writes_tensors_ || first_received_) destination_ = std::make_shared<Destination>();
  if (first_received_) destination_->received.emplace(*first_received_);
  return destination_;
}

BufferRef::Shared BufferRef::end_after(Gate& gate, std::unique_ptr<BufferRef> buffer_ref) {
  Shared shared = std::make_shared<std::unique_ptr<BufferRef>>(std::move(buffer_ref));
  gate.before_done([shared, &ended = per_process<Ended>()]() mutable {
    std::lock_guard lock(ended.mutex);
    ended.loans.push_back(std::move(shared));
    any_ended = true;
  });
  return shared;
}

void BufferRef::collect() {
  if (!any_ended.load(std::memory_order_relaxed) || !any_ended.exchange(false)) return;
  Ended& ended = per_process<Ended>();
  std::unique_lock lock(ended.mutex);
  std::vector<Shared> loans = std::exchange(ended.loans, {});
  lock.unlock();
  for (const Shared& buffer_ref : loans) buffer_ref->reset();
}

}  // namespace ferry::python

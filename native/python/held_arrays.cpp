#include "python/held_arrays.hpp"

#include "base/codec.hpp"

namespace ferry::python {
namespace {

const dlpack_abi::ExchangeApi* exchange_api_of(nb::tuple tensor_types) {
  if (tensor_types.size() == 0) return nullptr;
  nb::object capsule = nb::getattr(tensor_types[0], "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  auto* api = static_cast<const dlpack_abi::ExchangeApi*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return api->major == 1 && api->describe ? api : nullptr;
}

std::byte* first_element(const nb::dlpack::dltensor& described) {
  return static_cast<std::byte*>(described.data) + described.byte_offset;
}

nb::object call_method(nb::handle object, PyObject* name) {
  nb::object result = nb::steal(PyObject_CallMethodNoArgs(object.ptr(), name));
  if (!result.is_valid()) throw nb::python_error();
  return result;
}

}  // namespace

HeldArrays::HeldArrays(nb::list arrays, bool writable, nb::tuple tensor_types)
    : writable_(writable), objects_(arrays) {
  const dlpack_abi::ExchangeApi* api = exchange_api_of(tensor_types);
  arrays_.reserve(objects_.size());
  for (nb::handle object : objects_) {
    bool plain = false;
    for (nb::handle type : tensor_types) plain |= type.is(object.type());
    nb::dlpack::dltensor described;
    if (plain && api && api->describe(object.ptr(), &described) != 0) {
      PyErr_Clear();
      plain = false;
    }
    // A complex tensor may be lazily conjugated, and other devices have private formats.
    int32_t device = described.device.device_type;
    if (!plain || !api || described.data == nullptr || described.strides == nullptr ||
        described.dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Complex) ||
        (device != Device::kHost && device != Device::kCuda)) {
      add_described(object);
      continue;
    }
    Kind kind{described.dtype.code, described.dtype.bits * described.dtype.lanes, device,
              described.device.device_id};
    if (add_like_earlier(object, described, kind)) continue;
    add_described(object);
    if (arrays_.back().span.base == first_element(described))
      first_of_kind_.try_emplace(kind, arrays_.size() - 1);
  }
}

bool HeldArrays::add_like_earlier(nb::handle tensor, const nb::dlpack::dltensor& described,
                                  Kind kind) {
  static PyObject* is_neg = PyUnicode_InternFromString("is_neg");
  static PyObject* untyped_storage = PyUnicode_InternFromString("untyped_storage");
  auto earlier = first_of_kind_.find(kind);
  if (earlier == first_of_kind_.end() || kind[1] % 8 != 0) return false;
  const Span& like = arrays_[earlier->second].span;
  int64_t itemsize = kind[1] / 8;
  axes_.clear();
  for (int i = 0; i < described.ndim; ++i)
    axes_.push_back({static_cast<uint64_t>(described.shape[i]), described.strides[i] * itemsize});
  Span span = Span::strided(first_element(described), itemsize, axes_);
  if (!call_method(tensor, is_neg).is(Py_False)) return false;

  StorageHold& hold = holds_.emplace_back(call_method(tensor, untyped_storage), !like.on_device());
  auto [low, high] = span.reach();
  if (!hold.anonymous() || low < hold.address() || high > hold.address() + hold.nbytes()) {
    holds_.pop_back();
    return false;
  }
  span.device = like.device;
  if (writable_) {
    hold.expect_writes();
    span.moved = &hold.moved();
  }
  arrays_.push_back({std::move(span), tensor});
  Encoder out(signature_);
  out.put(earlier->second);
  out.put_list<Axis>(axes_);
  return true;
}

void HeldArrays::add_described(nb::handle object) {
  nb::object described = BufferRef::array_or_view(object);
  Span span = buffer_ref_.borrow_one(described, {.writable = writable_});
  span.dtype = nullptr;  // The plan has compared the types.
  Encoder out(signature_);
  out.put(SIZE_MAX);
  if (described.is(object) && !nb::hasattr(object, "spec")) {
    out.put(nb::hash(object.attr("dtype")));
  } else {
    signature_ += nb::repr(described.attr("spec")).c_str();
    out.put<uint8_t>(nb::cast<bool>(described.attr("raw")));
  }
  for (const char* name : {"shape", "strides"}) {
    nb::tuple numbers(described.attr(name));
    out.put(numbers.size());
    for (nb::handle number : numbers) out.put(nb::cast<int64_t>(number));
  }
  arrays_.push_back({std::move(span), {}});
}

const std::string& HeldArrays::signature() {
  if (std::exchange(signed_overlaps_, true)) return signature_;
  struct Reach {
    uintptr_t low, high;
    uint64_t index;
  };
  std::vector<Reach> reaches;
  reaches.reserve(arrays_.size());
  for (size_t i = 0; i < arrays_.size(); ++i) {
    auto [low, high] = arrays_[i].span.reach();
    if (low < high) reaches.push_back({low, high, i});
  }
  std::ranges::stable_sort(reaches, {}, &Reach::low);
  // Each array that begins inside an earlier one, the first of their group, and their distance.
  std::vector<std::array<uint64_t, 3>> overlaps;
  for (Reach group{}; const Reach& reach : reaches) {
    if (reach.low < group.high) {
      overlaps.push_back({reach.index, group.index, reach.low - group.low});
      group.high = std::max(group.high, reach.high);
    } else {
      group = reach;
    }
  }
  std::ranges::sort(overlaps);
  Encoder(signature_).put_list<std::array<uint64_t, 3>>(overlaps);
  return signature_;
}

Span HeldArrays::box(std::span<const int64_t> row) const {
  std::array<Axis, 65> axes;
  size_t count = (row.size() - 3) / 2;
  if (row.size() < 3 || count > axes.size() || static_cast<uint64_t>(row[0]) >= arrays_.size())
    throw Error(Code::kInvalid, "a table of boxes is malformed");
  for (size_t i = 0; i < count; ++i)
    axes[i] = {static_cast<uint64_t>(row[3 + 2 * i]), row[4 + 2 * i]};
  const Span& whole = arrays_[row[0]].span;
  auto* first = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(whole.base) + row[1]);
  Span span = Span::strided(first, row[2], {axes.data(), count});
  auto [low, high] = span.reach();
  auto [lowest, highest] = whole.reach();
  if (span.nbytes > 0 && !(lowest <= low && low < high && high <= highest))
    throw Error(Code::kOutOfRange, "a box lies outside its array");
  span.device = whole.device;
  span.raw = whole.raw;
  span.moved = whole.moved;
  return span;
}

void HeldArrays::note_written(size_t index) {
  if (!writable_) throw Error(Code::kInvalid, "the destination is read-only");
  const Array& array = arrays_[index];
  if (auto* version = array.tensor ? version_counter_of(array.tensor) : array.span.version)
    ++*version;
}

}  // namespace ferry::python

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/log.hpp"
#include "device/blocking_calls.hpp"
#include "device/driver.hpp"
#include "device/registered_memory.hpp"
#include "python/pending.hpp"

namespace ferry::python {
namespace {

// A kind, as DLPack numbers them, and an index.
using DeviceId = std::pair<int32_t, int32_t>;

Device device_from(DeviceId id) { return {static_cast<Device::Kind>(id.first), id.second}; }

class DeviceMemory {
 public:
  DeviceMemory(DeviceId device, uint64_t nbytes) : device_(device_from(device)) {
    without_gil([&] {
      OnDevice driver(device_);
      if (nbytes > 0) data_ = driver->allocate(nbytes);
    });
  }
  DeviceMemory(const DeviceMemory&) = delete;
  ~DeviceMemory() {
    if (data_ == nullptr || generation_.inherited()) return;
    without_gil([this] {
      try_blocking_call(device_,
                        [device = device_, data = data_] { OnDevice(device)->free(data); });
    });
  }

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data_); }

 private:
  ForkGeneration generation_;
  Device device_;
  std::byte* data_ = nullptr;
};

// Keeps a host array page-locked for a kind of device, and alive until it is unlocked again. If the
// driver refuses, copies go through staging buffers as they would have.
class PageLock {
 public:
  PageLock(DeviceId device, nb::handle array) : device_(device_from(device)) {
    BufferRef::collect();
    Layout layout = buffer_ref_->borrow(array, {.writable = true});
    if (layout.on_device() || layout.size() > 1 || (layout.size() == 1 && !layout[0].axes.empty()))
      throw Error(Code::kInvalid, "only one contiguous array on the host can be pinned");
    if (layout.nbytes() == 0) return;
    without_gil([&] {
      Status status = attempt([&] { OnDevice(device_)->pin(layout[0].base, layout.nbytes()); });
      if (!status.ok()) return log(Level::kInfo, "an array stays pageable: " + status.cause);
      data_ = layout[0].base;
    });
  }
  PageLock(const PageLock&) = delete;
  ~PageLock() {
    if (data_ == nullptr || generation_.inherited()) return;
    std::shared_ptr<Operation> unpinned;
    without_gil([&] {
      unpinned = try_blocking_call(
          device_, [device = device_, data = data_] { OnDevice(device)->unpin(data); });
    });
    // If the array went first, the driver would take new memory at its address for the old pages.
    if (!unpinned->done()) BufferRef::end_after(*unpinned, std::move(buffer_ref_));
  }

 private:
  ForkGeneration generation_;
  Device device_;
  std::unique_ptr<BufferRef> buffer_ref_ = std::make_unique<BufferRef>();
  std::byte* data_ = nullptr;
};

// Registers the memory at an address for as long as it lives. Host memory needs nothing.
class AddressRegistration {
 public:
  AddressRegistration(uintptr_t address, uint64_t nbytes) {
    Layout layout;
    layout.append(
        Span::contiguous(reinterpret_cast<void*>(address), nbytes, device_holding(address)));
    memory_.emplace(layout);
  }
  ~AddressRegistration() {
    without_gil([this] { memory_.reset(); });
  }

 private:
  std::optional<RegisteredMemory> memory_;
};

// Ends when the work that is queued on the buffers' streams by now has run. Empty if it has.
std::optional<Pending> mark_streams(nb::handle buffers, nb::handle timeout) {
  std::shared_ptr<Operation> ready;
  BufferRef().borrow(buffers, {.ready = &ready, .timeout = timeout_from(timeout, kForever)});
  if (!ready) return std::nullopt;
  return Pending(std::move(ready), "waiting for", "a device's stream");
}

auto export_dlpack(uintptr_t address, const std::vector<size_t>& shape,
                   const std::vector<int64_t>& steps, std::pair<uint8_t, uint8_t> type,
                   DeviceId device, nb::handle owner) {
  return nb::ndarray<nb::array_api>(reinterpret_cast<void*>(address), shape.size(), shape.data(),
                                    owner, steps.data(), {type.first, type.second, 1}, device.first,
                                    device.second);
}

}  // namespace

void bind_devices(nb::module_& module) {
  auto releasing = [](auto&& work) {
    decltype(work()) result{};
    without_gil([&] { result = work(); });
    return result;
  };
  nb::class_<DeviceMemory>(module, "DeviceMemory")
      .def(nb::init<DeviceId, uint64_t>(), "device"_a, "nbytes"_a)
      .def_prop_ro("address", &DeviceMemory::address);
  nb::class_<PageLock>(module, "PageLock")
      .def(nb::init<DeviceId, nb::handle>(), "device"_a, "array"_a);
  nb::class_<AddressRegistration>(module, "AddressRegistration")
      .def(nb::init<uintptr_t, uint64_t>(), "address"_a, "nbytes"_a);
  module.def(
      "device_count",
      [=](int32_t kind) {
        return releasing([&] { return Driver::of(device_from({kind, 0}).kind).device_count(); });
      },
      "kind"_a);
  module.def(
      "current_device",
      [](int32_t kind) { return Driver::of(device_from({kind, 0}).kind).current_device(); },
      "kind"_a);
  module.def("any_driver_loaded",
             [] { return Driver::if_loaded(Device::kCuda) || Driver::if_loaded(Device::kNpu); });
  module.def(
      "device_holding",
      [](uint64_t address) {
        Device device = device_holding(address);
        return DeviceId{device.kind, device.index};
      },
      "address"_a);
  module.def(
      "require_device_memory",
      [=](DeviceId device, uint64_t low, uint64_t high) {
        releasing([&] { return blocks_under(device_from(device), low, high); });
      },
      "device"_a, "low"_a, "high"_a);
  module.def(
      "await_streams", [](nb::handle buffers) { BufferRef().borrow(buffers, {}); }, "buffers"_a);
  module.def("mark_streams", mark_streams, "buffers"_a, "timeout"_a.none());
  module.def("export_dlpack", export_dlpack, "address"_a, "shape"_a, "steps"_a, "dtype"_a,
             "device"_a, "owner"_a);
}

}  // namespace ferry::python

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "device/driver.hpp"
#include "python/buffer_ref.hpp"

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
    // Freeing waits for all the work on the device.
    without_gil([this] { attempt([this] { OnDevice(device_)->free(data_); }); });
  }

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data_); }

 private:
  ForkGeneration generation_;
  Device device_;
  std::byte* data_ = nullptr;
};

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
  module.def("export_dlpack", export_dlpack, "address"_a, "shape"_a, "steps"_a, "dtype"_a,
             "device"_a, "owner"_a);
}

}  // namespace ferry::python

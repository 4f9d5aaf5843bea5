#include "device/driver.hpp"

#include <cstdio>

#include "base/status.hpp"
#include "base/unique_fd.hpp"
#include "device/vendors.hpp"

namespace ferry {
namespace {

struct Vendor {
  Device::Kind kind;
  const char* prefix;
  const VendorLibrary::Identity& identity;
  std::unique_ptr<Driver> (*make)(const VendorLibrary&);
};

const Vendor kVendors[] = {{Device::kCuda, "cuda", kCudaLibrary, make_cuda_driver},
                           {Device::kNpu, "npu", kAscendLibrary, make_ascend_driver}};

struct Drivers {
  struct Slot {
    std::optional<VendorLibrary> library;
    std::unique_ptr<Driver> driver;
    uint64_t absent_at = 0;  // A value of `libraries_loaded()`.
  };

  std::mutex mutex;
  Slot slots[std::size(kVendors)];
};

const Vendor& vendor_of(Device::Kind kind) {
  for (const Vendor& vendor : kVendors) {
    if (vendor.kind == kind) return vendor;
  }
  throw Error(Code::kUnavailable, "device type " + std::to_string(kind) + " is not supported");
}

Driver* find_driver(Device::Kind kind, bool load) {
  const Vendor& vendor = vendor_of(kind);
  Drivers& drivers = per_process<Drivers>();
  std::lock_guard lock(drivers.mutex);
  Drivers::Slot& slot = drivers.slots[&vendor - kVendors];
  if (slot.driver) return slot.driver.get();
  if (!load) {
    // Asking the loader searches the disk, so ask only when the answer can have changed.
    uint64_t loaded = libraries_loaded();
    if (slot.absent_at == loaded) return nullptr;
    slot.absent_at = loaded;
    if (!VendorLibrary::is_loaded(vendor.identity)) return nullptr;
  }
  slot.driver = vendor.make(slot.library.emplace(vendor.identity));
  return slot.driver.get();
}

Driver& driver_with(Device device) {
  Driver& driver = Driver::of(device.kind);
  int count = driver.device_count();
  if (device.index >= 0 && device.index < count) return driver;
  const VendorLibrary::Identity& library = vendor_of(device.kind).identity;
  throw Error(Code::kUnavailable, "there is no " + name_of(device) + ": " + library.file + "'s " +
                                      library.count_call + " reports " + std::to_string(count) +
                                      " devices; use a lower index, or check " +
                                      library.visibility_variable);
}

[[noreturn]] void throw_unsupported() {
  throw Error(Code::kUnavailable, "the driver of this device has no such call");
}

}  // namespace

void Driver::load_kernels() { throw_unsupported(); }

void Driver::launch(const Launch&, Stream) { throw_unsupported(); }

void Driver::call_in_order(void (*)(void*), void*, Stream) { throw_unsupported(); }

bool Driver::is_capturing(Stream) { throw_unsupported(); }

uint64_t Driver::id_of(Stream) { throw_unsupported(); }

UniqueFd Driver::export_chunk(const Block&) { throw_unsupported(); }

uint64_t Driver::import_chunks(std::span<const Block>, const std::function<UniqueFd(size_t)>&) {
  throw_unsupported();
}

void Driver::end_import_of_chunks(std::span<const Block>, uint64_t) { throw_unsupported(); }

Driver& Driver::of(Device::Kind kind) { return *find_driver(kind, true); }

Driver* Driver::if_loaded(Device::Kind kind) { return find_driver(kind, false); }

OnDevice::OnDevice(Device device)
    : driver_(driver_with(device)), before_(driver_.select(device.index)) {}

std::string name_of(Device device) {
  if (device.kind == Device::kHost) return "cpu";
  return std::string(vendor_of(device.kind).prefix)
      .append(":")
      .append(std::to_string(device.index));
}

Device device_holding(uint64_t address) {
  for (const Vendor& vendor : kVendors) {
    Driver* driver = Driver::if_loaded(vendor.kind);
    if (auto index = driver ? driver->device_holding(address) : std::nullopt) {
      return {vendor.kind, *index};
    }
  }
  return {};
}

bool is_pinned(const Span& span, Device::Kind kind) {
  auto [low, high] = span.reach();
  return Driver::of(kind).is_pinned(low, high);
}

std::vector<Driver::Block> blocks_under(Device device, uint64_t low, uint64_t high) {
  OnDevice driver(device);
  std::vector<Driver::Block> blocks;
  for (uint64_t at = low; at < high; at = blocks.back().end()) {
    std::optional<Driver::Block> block;
    if (driver->device_holding(at) == device.index) block = driver->block_holding(at, high);
    if (!block || at - block->address >= block->nbytes) {
      char address[24];
      std::snprintf(address, sizeof address, "%#llx", static_cast<unsigned long long>(at));
      throw Error(Code::kOutOfRange,
                  std::string("the address ") + address + " is not memory of " + name_of(device));
    }
    blocks.push_back(*block);
  }
  return blocks;
}

}  // namespace ferry

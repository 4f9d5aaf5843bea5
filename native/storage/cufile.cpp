#include "storage/cufile.hpp"

#include <optional>

#include "base/unique_fd.hpp"

namespace ferry {

constexpr VendorLibrary::Identity kCufileLibrary{"libcufile.so.0",
                                                 "install NVIDIA's nvidia-gds package"};

Cufile& Cufile::instance() {
  struct Once {
    std::once_flag flag;
    std::optional<Cufile> library;
    Status status;
  };
  Once& once = per_process<Once>();
  std::call_once(once.flag, [&] { once.status = attempt([&] { once.library.emplace(); }); });
  if (!once.status.ok()) throw Error(once.status);
  return *once.library;
}

Cufile::Cufile() : library_(kCufileLibrary) {
  call(Call<>(library_, "cuFileDriverOpen"));
  Call<cufile::Properties*> describe(library_, "cuFileDriverGetProperties");
  cufile::Properties properties{};
  call(describe, &properties);
  if (properties.supported_storage == 0) fail(describe.name(), "no storage here supports it");
  if (properties.max_batch_requests > 0)
    batch_capacity_ = std::min(batch_capacity_, properties.max_batch_requests);
}

void Cufile::fail(const char* name, const std::string& cause) const {
  library_.fail(name, cause, "run NVIDIA's `gdscheck -p`");
}

std::vector<cufile::BatchEvent> Cufile::run_batch(Device device,
                                                  std::span<cufile::BatchRequest> requests) {
  std::vector<cufile::BatchEvent> events(requests.size());
  std::unique_lock lock(mutex_);
  auto idle = idle_batches_.extract(device);
  lock.unlock();
  void* batch = idle ? idle.mapped() : nullptr;
  if (!idle) call(set_up_, &batch, batch_capacity_);
  Status status = attempt([&] {
    for (size_t ended = 0; ended < requests.size();) {
      size_t submitted = std::min<size_t>(ended + batch_capacity_, requests.size());
      call(submit_, batch, submitted - ended, &requests[ended], 0);
      for (unsigned count; ended < submitted; ended += count) {
        count = submitted - ended;
        call(collect_, batch, count, &count, &events[ended], nullptr);
      }
    }
  });
  if (!status.ok()) {
    cancel_(batch);
    destroy_(batch);
    throw Error(std::move(status));
  }
  lock.lock();
  idle_batches_.emplace(device, batch);
  return events;
}

}  // namespace ferry

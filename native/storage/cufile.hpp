#pragma once

#include <sys/types.h>

#include <map>
#include <mutex>
#include <span>

#include "device/vendor_library.hpp"
#include "memory/layout.hpp"
#include "storage/cufile_abi.hpp"

namespace ferry {

// NVIDIA's libcufile. Its calls need the device to be selected.
class Cufile {
  const VendorLibrary library_;

 public:
  // If libcufile is unavailable, every call throws the same error.
  static Cufile& instance();
  Cufile();

  [[noreturn]] void fail(const char* name, const std::string& cause) const;

  template <class Call, class... Arguments>
  void call(const Call& function, Arguments... arguments) const {
    int error = function(arguments...).error;
    if (error != 0) fail(function.name(), "error " + std::to_string(error));
  }

  // Runs the requests together, and returns an event for each. If it throws, none is still running.
  std::vector<cufile::BatchEvent> run_batch(Device device,
                                            std::span<cufile::BatchRequest> requests);

  template <class... Arguments>
  using Call = VendorCall<cufile::Result(Arguments...)>;
  using Move = VendorCall<ssize_t(void*, void*, size_t, off_t, off_t)>;
  const Move read{library_, "cuFileRead"};
  const Move write{library_, "cuFileWrite"};
  const Call<void**, cufile::Description*> add_file{library_, "cuFileHandleRegister"};
  const VendorCall<void(void*)> remove_file{library_, "cuFileHandleDeregister"};
  const Call<const void*, size_t, int> add_buffer{library_, "cuFileBufRegister"};
  const Call<const void*> remove_buffer{library_, "cuFileBufDeregister"};

 private:
  const Call<void**, unsigned> set_up_{library_, "cuFileBatchIOSetUp"};
  const Call<void*, unsigned, cufile::BatchRequest*, unsigned> submit_{library_,
                                                                       "cuFileBatchIOSubmit"};
  const Call<void*, unsigned, unsigned*, cufile::BatchEvent*, timespec*> collect_{
      library_, "cuFileBatchIOGetStatus"};
  const Call<void*> cancel_{library_, "cuFileBatchIOCancel"};
  const VendorCall<void(void*)> destroy_{library_, "cuFileBatchIODestroy"};

  unsigned batch_capacity_ = cufile::kMaxBatchRequests;
  // Setting a batch up is slow, so it is kept. There are never more than threads have used at once.
  std::mutex mutex_;
  std::multimap<Device, void*> idle_batches_;
};

}  // namespace ferry

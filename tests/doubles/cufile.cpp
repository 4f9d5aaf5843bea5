// A double of libcufile over the double of libcuda, with the prototypes of the real header.

#include <cufile.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <string>

#include "storage/cufile_abi.hpp"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace ours = ferry::cufile;
static_assert(int{ours::kOpaqueDescriptor} == int{CU_FILE_HANDLE_TYPE_OPAQUE_FD});
static_assert(ours::kInvalidMappingRange == CU_FILE_INVALID_MAPPING_RANGE);
static_assert(ours::kInvalidValue == CU_FILE_INVALID_VALUE);
static_assert(ours::kHandleNotRegistered == CU_FILE_HANDLE_NOT_REGISTERED);
static_assert(sizeof(ours::Result) == sizeof(CUfileError_t));
static_assert(offsetof(ours::Result, error) == offsetof(CUfileError_t, err));
static_assert(sizeof(ours::Description) == sizeof(CUfileDescr_t));
static_assert(offsetof(ours::Description, fd) == offsetof(CUfileDescr_t, handle.fd));
static_assert(sizeof(ours::Properties) >= sizeof(CUfileDrvProps_t));
static_assert(offsetof(ours::Properties, supported_storage) ==
              offsetof(CUfileDrvProps_t, nvfs.dstatusflags));

namespace {

std::atomic<long> moved_bytes{0}, handles{0};

// The call that the test wants to fail.
bool fails(const char* call) {
  const char* chosen = std::getenv("CUFILE_DOUBLE_FAILS");
  return chosen != nullptr && std::string(chosen) == call;
}

template <class Call>
ssize_t move(Call call, const char* name, CUfileHandle_t handle, const void* base, size_t nbytes,
             off_t offset, off_t skip) {
  void* cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  auto bytes_at = reinterpret_cast<char* (*)(uintptr_t, size_t)>(dlsym(cuda, "double_bytes_at"));
  auto device_now = reinterpret_cast<int (*)(int*)>(dlsym(cuda, "cuCtxGetDevice"));
  char* bytes = bytes_at(reinterpret_cast<uintptr_t>(base) + skip, nbytes);
  if (int device; bytes == nullptr || device_now(&device) != 0) return -CU_FILE_CUDA_DRIVER_ERROR;
  if (fails(name)) return -CU_FILE_INTERNAL_ERROR;
  ssize_t moved = call(*static_cast<int*>(handle), bytes, nbytes, offset);
  if (moved > 0) moved_bytes += moved;
  return moved;
}

}  // namespace

EXPORT CUfileError_t cuFileDriverOpen() {
  return {fails(__func__) ? CU_FILE_DRIVER_NOT_INITIALIZED : CU_FILE_SUCCESS, CUDA_SUCCESS};
}

EXPORT CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t* properties) {
  *properties = {};
  properties->nvfs.dstatusflags = fails(__func__) ? 0 : 1 << CU_FILE_NVME_SUPPORTED;
  return {CU_FILE_SUCCESS, CUDA_SUCCESS};
}

// It reopens the file without O_DIRECT, since the real one takes any address.
EXPORT CUfileError_t cuFileHandleRegister(CUfileHandle_t* handle, CUfileDescr_t* description) {
  int flags = fcntl(description->handle.fd, F_GETFL);
  if (fails(__func__) || description->type != CU_FILE_HANDLE_TYPE_OPAQUE_FD ||
      !(flags & O_DIRECT)) {
    return {CU_FILE_IO_NOT_SUPPORTED, CUDA_SUCCESS};
  }
  std::string path = "/proc/self/fd/" + std::to_string(description->handle.fd);
  *handle = new int(open(path.c_str(), flags & O_ACCMODE));
  ++handles;
  return {CU_FILE_SUCCESS, CUDA_SUCCESS};
}

EXPORT void cuFileHandleDeregister(CUfileHandle_t handle) {
  close(*static_cast<int*>(handle));
  delete static_cast<int*>(handle);
  --handles;
}

EXPORT ssize_t cuFileRead(CUfileHandle_t handle, void* base, size_t nbytes, off_t offset,
                          off_t skip) {
  return move(pread, __func__, handle, base, nbytes, offset, skip);
}

EXPORT ssize_t cuFileWrite(CUfileHandle_t handle, const void* base, size_t nbytes, off_t offset,
                           off_t skip) {
  return move(pwrite, __func__, handle, base, nbytes, offset, skip);
}

EXPORT long double_moved_bytes() { return moved_bytes; }

EXPORT long double_handles() { return handles; }

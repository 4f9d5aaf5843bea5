// A double of libcufile over the double of libcuda, with the prototypes of the real header.

#include <cufile.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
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

static_assert(offsetof(ours::Properties, max_batch_requests) ==
              offsetof(CUfileDrvProps_t, max_batch_io_size));
static_assert(ours::kBatchMode == CUFILE_BATCH && ours::kComplete == CUFILE_COMPLETE);
static_assert(ours::kRead == CUFILE_READ && ours::kWrite == CUFILE_WRITE);
static_assert(sizeof(ours::BatchRequest) == sizeof(CUfileIOParams_t));
static_assert(sizeof(ours::BatchEvent) == sizeof(CUfileIOEvents_t));
#define SAME_PLACE(Ours, mine, Real, real) \
  static_assert(offsetof(ours::Ours, mine) == offsetof(Real, real))
SAME_PLACE(BatchRequest, base, CUfileIOParams_t, u.batch.devPtr_base);
SAME_PLACE(BatchRequest, file_offset, CUfileIOParams_t, u.batch.file_offset);
SAME_PLACE(BatchRequest, base_offset, CUfileIOParams_t, u.batch.devPtr_offset);
SAME_PLACE(BatchRequest, nbytes, CUfileIOParams_t, u.batch.size);
SAME_PLACE(BatchRequest, file, CUfileIOParams_t, fh);
SAME_PLACE(BatchRequest, opcode, CUfileIOParams_t, opcode);
SAME_PLACE(BatchRequest, cookie, CUfileIOParams_t, cookie);
SAME_PLACE(BatchEvent, status, CUfileIOEvents_t, status);
SAME_PLACE(BatchEvent, result, CUfileIOEvents_t, ret);

namespace {

constexpr unsigned kMaxBatchRequests = 128;
constexpr size_t kMaxBatchRequestBytes = 16 << 20;

struct Batch {
  unsigned capacity;
  std::deque<CUfileIOParams_t> pending;
};

std::mutex mutex;
std::map<std::string, long> counts;
std::map<const void*, size_t> buffers;  // The registered ones, by their first address.

void count(const char* what, long change = 1) {
  std::lock_guard lock(mutex);
  counts[what] += change;
}

// Zero unless a buffer was registered with exactly this address.
size_t registered_bytes(const void* base) {
  std::lock_guard lock(mutex);
  auto found = buffers.find(base);
  return found == buffers.end() ? 0 : found->second;
}

CUfileError_t result(CUfileOpError error) { return {error, CUDA_SUCCESS}; }

// The call that the test wants to fail.
bool fails(const char* call) {
  const char* chosen = std::getenv("CUFILE_DOUBLE_FAILS");
  return chosen != nullptr && std::string(chosen) == call;
}

// Null without a current context, or if the range is not all device memory.
char* device_bytes(const void* base, off_t skip, size_t nbytes) {
  void* cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  auto bytes_at = reinterpret_cast<char* (*)(uintptr_t, size_t)>(dlsym(cuda, "double_bytes_at"));
  auto device_now = reinterpret_cast<int (*)(int*)>(dlsym(cuda, "cuCtxGetDevice"));
  int device;
  return device_now(&device) == 0 ? bytes_at(reinterpret_cast<uintptr_t>(base) + skip, nbytes)
                                  : nullptr;
}

template <class Call>
ssize_t move(Call call, const char* name, CUfileHandle_t handle, const void* base, size_t nbytes,
             off_t offset, off_t skip) {
  count(name);
  char* bytes = device_bytes(base, skip, nbytes);
  size_t registered = registered_bytes(base);
  if (bytes == nullptr) return -CU_FILE_CUDA_DRIVER_ERROR;
  if (registered > 0 && skip + nbytes > registered) return -CU_FILE_INVALID_MAPPING_RANGE;
  if (fails(name)) return -CU_FILE_INTERNAL_ERROR;
  ssize_t moved = call(*static_cast<int*>(handle), bytes, nbytes, offset);
  if (moved > 0) count(registered > 0 ? "bytes in place" : "bytes bounced", moved);
  return moved;
}

}  // namespace

EXPORT CUfileError_t cuFileDriverOpen() {
  return {fails(__func__) ? CU_FILE_DRIVER_NOT_INITIALIZED : CU_FILE_SUCCESS, CUDA_SUCCESS};
}

EXPORT CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t* properties) {
  *properties = {};
  properties->max_batch_io_size = kMaxBatchRequests;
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
  count("handles");
  return {CU_FILE_SUCCESS, CUDA_SUCCESS};
}

EXPORT void cuFileHandleDeregister(CUfileHandle_t handle) {
  close(*static_cast<int*>(handle));
  delete static_cast<int*>(handle);
  count("handles", -1);
}

EXPORT ssize_t cuFileRead(CUfileHandle_t handle, void* base, size_t nbytes, off_t offset,
                          off_t skip) {
  return move(pread, __func__, handle, base, nbytes, offset, skip);
}

EXPORT ssize_t cuFileWrite(CUfileHandle_t handle, const void* base, size_t nbytes, off_t offset,
                           off_t skip) {
  return move(pwrite, __func__, handle, base, nbytes, offset, skip);
}

EXPORT CUfileError_t cuFileBufRegister(const void* base, size_t nbytes, int flags) {
  count(__func__);
  if (flags != 0 || device_bytes(base, 0, nbytes) == nullptr) return result(CU_FILE_INVALID_VALUE);
  if (fails(__func__)) return result(CU_FILE_GPU_MEMORY_PINNING_FAILED);
  std::lock_guard lock(mutex);
  if (!buffers.emplace(base, nbytes).second) return result(CU_FILE_MEMORY_ALREADY_REGISTERED);
  return ++counts["buffers"], result(CU_FILE_SUCCESS);
}

EXPORT CUfileError_t cuFileBufDeregister(const void* base) {
  if (device_bytes(base, 0, 1) == nullptr) return result(CU_FILE_INVALID_VALUE);
  std::lock_guard lock(mutex);
  if (buffers.erase(base) == 0) return result(CU_FILE_MEMORY_NOT_REGISTERED);
  return --counts["buffers"], result(CU_FILE_SUCCESS);
}

EXPORT CUfileError_t cuFileBatchIOSetUp(CUfileBatchHandle_t* handle, unsigned capacity) {
  if (fails(__func__) || capacity == 0 || capacity > kMaxBatchRequests)
    return result(CU_FILE_INTERNAL_ERROR);
  return *handle = new Batch{capacity}, result(CU_FILE_SUCCESS);
}

EXPORT CUfileError_t cuFileBatchIOSubmit(CUfileBatchHandle_t handle, unsigned number,
                                         CUfileIOParams_t* requests, unsigned flags) {
  count(__func__);
  Batch& batch = *static_cast<Batch*>(handle);
  if (batch.pending.size() + number > batch.capacity) return result(CU_FILE_BATCH_FULL);
  if (fails(__func__) || flags != 0 || number == 0) return result(CU_FILE_BATCH_SUBMIT_FAILED);
  batch.pending.insert(batch.pending.end(), requests, requests + number);
  return result(CU_FILE_SUCCESS);
}

// Requests end in no order, so the last runs first, and none runs before it is waited for.
EXPORT CUfileError_t cuFileBatchIOGetStatus(CUfileBatchHandle_t handle, unsigned least,
                                            unsigned* number, CUfileIOEvents_t* events, timespec*) {
  Batch& batch = *static_cast<Batch*>(handle);
  if (fails(__func__) || least > *number || least > batch.pending.size())
    return result(CU_FILE_INVALID_VALUE);
  for (*number = 0; *number < least; batch.pending.pop_back()) {
    const CUfileIOParams_t& request = batch.pending.back();
    const auto& [base, offset, skip, nbytes] = request.u.batch;
    ssize_t moved = -CU_FILE_INVALID_VALUE;
    if (request.mode == CUFILE_BATCH && nbytes <= kMaxBatchRequestBytes) {
      moved = request.opcode == CUFILE_READ
                  ? move(pread, "batch requests", request.fh, base, nbytes, offset, skip)
                  : move(pwrite, "batch requests", request.fh, base, nbytes, offset, skip);
    }
    events[(*number)++] = {request.cookie, moved < 0 ? CUFILE_FAILED : CUFILE_COMPLETE,
                           static_cast<size_t>(moved)};
  }
  return result(CU_FILE_SUCCESS);
}

EXPORT CUfileError_t cuFileBatchIOCancel(CUfileBatchHandle_t handle) {
  return static_cast<Batch*>(handle)->pending.clear(), result(CU_FILE_SUCCESS);
}

EXPORT void cuFileBatchIODestroy(CUfileBatchHandle_t handle) { delete static_cast<Batch*>(handle); }

EXPORT long cufile_double_count(const char* what) {
  std::lock_guard lock(mutex);
  return counts[what];
}

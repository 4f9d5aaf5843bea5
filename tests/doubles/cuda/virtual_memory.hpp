#pragma once

// Virtual memory management, on which torch's expandable segments are built.

#include "contexts.hpp"

namespace {

constexpr size_t kGranule = size_t{2} << 20;

// Each reference to physical memory has a handle of its own here.
auto& physicals = *new std::map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>>;
uint64_t last_id = 0;

CUmemGenericAllocationHandle handle_for(std::shared_ptr<Physical> physical) {
  ++machine.counts["chunk handles"];
  physicals[++last_id] = std::move(physical);
  return last_id;
}

std::shared_ptr<Allocation> reservation_at(CUdeviceptr address, size_t nbytes) {
  auto after = machine.allocations.upper_bound(address);
  if (after == machine.allocations.begin()) return nullptr;
  auto found = std::prev(after)->second;
  return found->is_reserved() && address + nbytes <= found->address + found->nbytes ? found
                                                                                    : nullptr;
}

}  // namespace

EXPORT CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t nbytes,
                            const CUmemAllocationProp* properties, unsigned long long) {
  STARTED;
  if (nbytes == 0 || nbytes % kGranule != 0) return CUDA_ERROR_INVALID_VALUE;
  int fd = memfd_create("double", MFD_CLOEXEC);
  if (fd < 0 || ftruncate(fd, nbytes) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = handle_for(std::make_shared<Physical>(fd, nbytes, properties->location.id,
                                                  properties->requestedHandleTypes));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  STARTED;
  if (physicals.erase(handle) == 0) return CUDA_ERROR_INVALID_VALUE;
  return --machine.counts["chunk handles"], CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressReserve(CUdeviceptr* address, size_t nbytes, size_t, CUdeviceptr,
                                    unsigned long long) {
  STARTED;
  if (nbytes == 0 || nbytes % kGranule != 0) return CUDA_ERROR_INVALID_VALUE;
  ++machine.counts["reserved ranges"];
  return *address = adopt(-1, nbytes, 0)->address, CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressFree(CUdeviceptr address, size_t nbytes) {
  STARTED;
  auto found = reservation_at(address, nbytes);
  if (!found || found->nbytes != nbytes || !found->chunks.empty()) return CUDA_ERROR_INVALID_VALUE;
  --machine.counts["reserved ranges"];
  return machine.allocations.erase(address), CUDA_SUCCESS;
}

EXPORT CUresult cuMemMap(CUdeviceptr address, size_t nbytes, size_t offset,
                         CUmemGenericAllocationHandle handle, unsigned long long) {
  STARTED;
  auto range = reservation_at(address, nbytes);
  auto physical = physicals.find(handle);
  if (!range || range->chunk_at(address) || physical == physicals.end() || offset != 0 ||
      physical->second->nbytes != nbytes)
    return CUDA_ERROR_INVALID_VALUE;
  char* place = range->bytes + (address - range->address);
  mmap(place, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, physical->second->fd, 0);
  madvise(place, nbytes, MADV_DONTFORK);
  range->chunks[address] = {physical->second, ++last_id};
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemSetAccess(CUdeviceptr address, size_t nbytes, const CUmemAccessDesc* access,
                               size_t count) {
  STARTED;
  auto range = reservation_at(address, nbytes);
  if (!range || count != 1 || access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
    return CUDA_ERROR_INVALID_VALUE;
  for (CUdeviceptr at = address; at < address + nbytes; at += range->block_at(at).second) {
    if (!range->chunks.contains(at)) return CUDA_ERROR_INVALID_VALUE;
    range->chunks[at].accessible = true;
  }
  return range->device = access->location.id, CUDA_SUCCESS;
}

// Unlike freeing, it lets no queued copy run first.
EXPORT CUresult cuMemUnmap(CUdeviceptr address, size_t nbytes) {
  STARTED;
  auto range = reservation_at(address, nbytes);
  if (range) wait_for_kernels(lock, range->device);
  if (!range || !range->chunks.contains(address) || range->block_at(address).second != nbytes)
    return CUDA_ERROR_INVALID_VALUE;
  mmap(range->bytes + (address - range->address), nbytes, PROT_NONE,
       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  return range->chunks.erase(address), CUDA_SUCCESS;
}

EXPORT CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* memory) {
  STARTED;
  auto address = reinterpret_cast<uintptr_t>(memory);
  auto range = reservation_at(address, 1);
  auto* chunk = range ? range->chunk_at(address) : nullptr;
  if (chunk == nullptr) return CUDA_ERROR_INVALID_VALUE;
  return *handle = handle_for(chunk->second.physical), CUDA_SUCCESS;
}

EXPORT CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                       CUmemGenericAllocationHandle handle) {
  STARTED;
  if (!physicals.contains(handle)) return CUDA_ERROR_INVALID_VALUE;
  *properties = {CU_MEM_ALLOCATION_TYPE_PINNED,
                 static_cast<CUmemAllocationHandleType>(physicals[handle]->handle_types),
                 {CU_MEM_LOCATION_TYPE_DEVICE, physicals[handle]->device}};
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                             CUmemAllocationHandleType type, unsigned long long) {
  STARTED;
  if (!physicals.contains(handle) || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
      !(physicals[handle]->handle_types & type))
    return CUDA_ERROR_INVALID_VALUE;
  return invalid_unless((*static_cast<int*>(out) = dup(physicals[handle]->fd)) >= 0);
}

EXPORT CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                               CUmemAllocationHandleType type) {
  STARTED;
  struct stat status;
  int fd = reinterpret_cast<intptr_t>(shared);
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || fstat(fd, &status) != 0)
    return CUDA_ERROR_INVALID_VALUE;
  *handle = handle_for(std::make_shared<Physical>(fcntl(fd, F_DUPFD_CLOEXEC, 0), status.st_size, 0,
                                                  CU_MEM_HANDLE_TYPE_NONE));
  return CUDA_SUCCESS;
}

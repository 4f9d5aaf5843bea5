#pragma once

// Allocating, pinning and describing memory, and its IPC handles.

#include "contexts.hpp"

EXPORT CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute,
                                      CUdeviceptr address) {
  STARTED;
  auto found = allocation_at(address);
  if (!found && !is_pinned(reinterpret_cast<void*>(address), 1)) return CUDA_ERROR_INVALID_VALUE;
  auto give = [out]<class T>(T value) { return *static_cast<T*>(out) = value, CUDA_SUCCESS; };
  std::pair<uintptr_t, size_t> range =
      found ? std::pair(found->address, found->nbytes)
            : std::pair<uintptr_t, size_t>(*std::prev(machine.pinned.upper_bound(address)));
  auto* chunk = found ? found->chunk_at(address) : nullptr;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give(found ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return give(found ? found->device : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return give(range.first);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return give(range.second);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return give(found && found->exportable && !found->is_reserved());
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
      return chunk ? give(chunk->second.id) : CUDA_ERROR_NOT_SUPPORTED;
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

EXPORT CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* nbytes, CUdeviceptr address) {
  IN_CONTEXT;
  auto found = allocation_at(address);
  if (!found) return CUDA_ERROR_NOT_FOUND;
  return std::tie(*base, *nbytes) = found->block_at(address), CUDA_SUCCESS;
}

EXPORT CUresult cuMemAlloc(CUdeviceptr* address, size_t nbytes) {
  IN_CONTEXT;
  note_unsafe_call();
  if (nbytes == 0) return CUDA_ERROR_INVALID_VALUE;
  return (*address = allocate(nbytes, device_now())) != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

EXPORT CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  wait_for_kernels(lock, device_now());
  return invalid_unless(release(address, false));
}

EXPORT CUresult cuMemHostAlloc(void** memory, size_t nbytes, unsigned) {
  IN_CONTEXT;
  note_unsafe_call();
  return *memory = allocate_pinned(nbytes), CUDA_SUCCESS;
}

EXPORT CUresult cuMemHostRegister(void* memory, size_t nbytes, unsigned) {
  IN_CONTEXT;
  if (is_pinned(memory, 1)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  return pin(memory, nbytes), CUDA_SUCCESS;
}

EXPORT CUresult cuMemHostUnregister(void* memory) {
  IN_CONTEXT;
  wait_for_kernels(lock, device_now());
  return unpin(memory) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

EXPORT CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  IN_CONTEXT;
  auto found = allocation_at(address);
  if (!found || !found->exportable || found->is_reserved() || found->imported_from >= 0)
    return CUDA_ERROR_INVALID_VALUE;
  Name name = name_of(*found, found->fd);
  *handle = {};
  std::memcpy(handle, &name, sizeof name);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  IN_CONTEXT;
  Name name;
  std::memcpy(&name, &handle, sizeof name);
  if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
  for (const auto& [_, each] : machine.allocations) {
    if (each->imported_from >= 0 && each->inode() == name.inode) return CUDA_ERROR_ALREADY_MAPPED;
  }
  auto opened = import(name, device_now());
  if (!opened) return CUDA_ERROR_INVALID_CONTEXT;
  return *address = opened->address, CUDA_SUCCESS;
}

EXPORT CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  IN_CONTEXT;
  wait_for_kernels(lock, device_now());
  auto found = allocation_at(address);
  bool opened_here = found && std::exchange(found, nullptr)->device == device_now();
  return invalid_unless(opened_here && release(address, true));
}

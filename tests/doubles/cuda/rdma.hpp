#pragma once

// GPUDirect RDMA. A dma-buf is a memfd here, and mapping it at an offset gives the device's bytes.
// `DOUBLE_DMABUF=0` takes dma-buf away. The device needs a flush after a NIC's writes, unless
// `DOUBLE_RDMA_ORDERED=1`. `double_count("cuFlushGPUDirectRDMAWrites")` counts the flushes.

#include "contexts.hpp"

namespace {

bool is_switched_on(const char* variable, bool by_default) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::atoi(value) != 0 : by_default;
}

bool has_dmabuf() { return is_switched_on("DOUBLE_DMABUF", true); }

}  // namespace

EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  STARTED;
  if (device < 0 || device >= device_count()) return CUDA_ERROR_INVALID_DEVICE;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
      return *value = has_dmabuf(), CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
      return *value = CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      *value = is_switched_on("DOUBLE_RDMA_ORDERED", false)
                   ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
                   : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE;
      return CUDA_SUCCESS;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

EXPORT CUresult cuMemGetHandleForAddressRange(void* out, CUdeviceptr address, size_t nbytes,
                                              CUmemRangeHandleType type, unsigned long long flags) {
  IN_CONTEXT;
  if (!has_dmabuf()) return CUDA_ERROR_NOT_SUPPORTED;
  size_t page = getpagesize();
  if (type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || flags != 0 || nbytes == 0 ||
      address % page != 0 || nbytes % page != 0)
    return CUDA_ERROR_INVALID_VALUE;
  auto found = allocation_at(address, nbytes - page + 1);
  if (!found || !found->exportable || found->imported_from >= 0) return CUDA_ERROR_INVALID_VALUE;
  // A memfd stands for one block from its start, so other ranges are not modelled.
  auto [start, length] = found->block_at(address);
  if (address != start || nbytes - page >= length) return CUDA_ERROR_NOT_SUPPORTED;
  int fd = found->is_reserved() ? found->chunk_at(address)->second.physical->fd : found->fd;
  return invalid_unless((*static_cast<int*>(out) = dup(fd)) >= 0);
}

EXPORT CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target,
                                           CUflushGPUDirectRDMAWritesScope scope) {
  IN_CONTEXT;
  return invalid_unless(target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX &&
                        (scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER ||
                         scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES));
}

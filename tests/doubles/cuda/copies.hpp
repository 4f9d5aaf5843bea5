#pragma once

// The copy calls.

#include "contexts.hpp"

namespace {

// Only memory from cuMemAlloc is mapped on a device's peers without being asked for.
bool needs_peer_call(const End& to, const End& from) {
  return to.allocation && from.allocation && to.allocation->device != from.allocation->device &&
         (to.allocation->is_reserved() || from.allocation->is_reserved());
}

// A copy with pageable memory is over when its call returns.
CUresult copy_on(Lock& lock, CUstream handle, End to, End from, size_t width, size_t rows = 1) {
  Stream* stream = stream_of(handle, device_now());
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (to.bytes == nullptr || from.bytes == nullptr) return CUDA_ERROR_INVALID_VALUE;
  enqueue(*stream, [=] { copy_now(to, from, width, rows); });
  for (const End& end : {to, from}) {
    if (end.allocation || is_pinned(end.bytes, end.pitch * (rows - 1) + width)) continue;
    ++machine.counts["pageable copies"];
    drain(lock, *stream);
  }
  return CUDA_SUCCESS;
}

}  // namespace

EXPORT CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t nbytes,
                                  CUstream stream) {
  IN_CONTEXT;
  return copy_on(lock, stream, End::device(to, nbytes), End::host(from), nbytes);
}

EXPORT CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t nbytes, CUstream stream) {
  IN_CONTEXT;
  return copy_on(lock, stream, End::host(to), End::device(from, nbytes), nbytes);
}

EXPORT CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t nbytes,
                                  CUstream stream) {
  IN_CONTEXT;
  End target = End::device(to, nbytes), source = End::device(from, nbytes);
  if (needs_peer_call(target, source)) return CUDA_ERROR_INVALID_VALUE;
  return copy_on(lock, stream, target, source, nbytes);
}

EXPORT CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                                  CUcontext from_context, size_t nbytes, CUstream stream) {
  IN_CONTEXT;
  End target = End::device(to, nbytes), source = End::device(from, nbytes);
  if (!target.allocation || target.allocation->device != to_context->device || !source.allocation ||
      source.allocation->device != from_context->device)
    return CUDA_ERROR_INVALID_VALUE;
  return copy_on(lock, stream, target, source, nbytes);
}

#if CUDA_VERSION >= 12080
// The copies of a batch have no order, so these run backwards.
EXPORT CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                                   CUmemcpyAttributes* attributes, size_t* firsts,
                                   size_t attribute_count,
#if CUDA_VERSION < 13000
                                   size_t*,
#endif
                                   CUstream stream) {
  IN_CONTEXT;
  if (count == 0 || attribute_count != 1 || firsts[0] != 0 ||
      attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM || stream == nullptr ||
      stream == CU_STREAM_LEGACY)
    return CUDA_ERROR_INVALID_VALUE;
  auto end = [](CUdeviceptr address, size_t nbytes) {
    void* memory = reinterpret_cast<void*>(address);
    return is_pinned(memory, nbytes) ? End::host(memory) : End::device(address, nbytes);
  };
  for (size_t i = count; i-- > 0;) {
    End target = end(to[i], sizes[i]), source = end(from[i], sizes[i]);
    if (needs_peer_call(target, source)) return CUDA_ERROR_INVALID_VALUE;
    if (CUresult result = copy_on(lock, stream, target, source, sizes[i])) return result;
  }
  return CUDA_SUCCESS;
}
#endif

EXPORT CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  IN_CONTEXT;
  size_t width = copy->WidthInBytes, rows = copy->Height;
  if (copy->srcXInBytes || copy->srcY || copy->dstXInBytes || copy->dstY || rows == 0 ||
      std::min(copy->srcPitch, copy->dstPitch) < width ||
      std::max(copy->srcPitch, copy->dstPitch) > INT32_MAX) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  auto end = [&](CUmemorytype type, const void* host, CUdeviceptr device, size_t pitch) {
    if (type == CU_MEMORYTYPE_HOST) return End::host(host, pitch);
    return End::device(type == CU_MEMORYTYPE_DEVICE ? device : 0, pitch * (rows - 1) + width,
                       pitch);
  };
  return copy_on(
      lock, stream, end(copy->dstMemoryType, copy->dstHost, copy->dstDevice, copy->dstPitch),
      end(copy->srcMemoryType, copy->srcHost, copy->srcDevice, copy->srcPitch), width, rows);
}

#pragma once

// Loading and launching kernels.

#include "contexts.hpp"
#include "kernel_runner.hpp"

// A module is its text.
EXPORT CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  wait_for_kernels(lock, device_now());
  return *module = static_cast<CUmodule>(const_cast<void*>(image)), CUDA_SUCCESS;
}

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT;
  std::string_view text(reinterpret_cast<const char*>(module));
  *function = reinterpret_cast<CUfunction>(kernel_named(name));
  bool found = *function && text.find(std::string(".entry ") + name + "(") != text.npos;
  return found ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y,
                               unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                               unsigned threads_z, unsigned, CUstream handle, void** arguments,
                               void**) {
  IN_CONTEXT;
  Stream* stream = stream_of(handle, device_now());
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (blocks_x == 0 || blocks_y == 0 || blocks_y > 65535 || threads_x > 1024 ||
      blocks_z * threads_y * threads_z != 1)
    return CUDA_ERROR_INVALID_VALUE;
  enqueue(*stream,
          [kernel = reinterpret_cast<Kernel*>(function),
           table = arguments ? *static_cast<const void**>(arguments[0]) : nullptr,
           grid = Grid{device_now(), blocks_y, blocks_x * threads_x}] { kernel(table, grid); });
  return CUDA_SUCCESS;
}

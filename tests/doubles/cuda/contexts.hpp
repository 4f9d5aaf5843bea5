#pragma once

// Starting the driver, devices and contexts, and the checks with which every call begins.

#include "../accelerator.hpp"
#include "abi_checks.hpp"

struct CUctx_st {
  int device;
};

namespace {

CUctx_st contexts[kDevices] = {{0}, {1}};
// An array, since a thread may call in while its destructors run.
thread_local CUcontext context_stack[64];
thread_local int context_depth = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void note_unsafe_call() {
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
    ++machine.counts["calls that spoil a capture"];
}

int device_now() { return context_stack[context_depth - 1]->device; }

CUresult invalid_unless(bool valid) { return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

}  // namespace

// Checked before the lock, which a forked child may have inherited in its held state.
#define STARTED                                                          \
  if (machine.started_by != getpid()) return CUDA_ERROR_NOT_INITIALIZED; \
  Lock lock(machine.mutex);                                              \
  if (int fault = enter(__func__)) return static_cast<CUresult>(fault)
#define IN_CONTEXT \
  STARTED;         \
  if (context_depth == 0) return CUDA_ERROR_INVALID_CONTEXT

EXPORT CUresult cuInit(unsigned flags) {
  if (machine.started_by != 0 && machine.started_by != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  Lock lock(machine.mutex);
  if (int fault = enter(__func__)) return static_cast<CUresult>(fault);
  if (device_count() == 0) return CUDA_ERROR_NO_DEVICE;
  machine.started_by = getpid();
  return invalid_unless(flags == 0);
}

EXPORT CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAMED(code) \
  if (error == code) return *name = #code, CUDA_SUCCESS
  NAMED(CUDA_ERROR_INVALID_VALUE);
  NAMED(CUDA_ERROR_OUT_OF_MEMORY);
  NAMED(CUDA_ERROR_NOT_INITIALIZED);
  NAMED(CUDA_ERROR_NO_DEVICE);
  NAMED(CUDA_ERROR_INVALID_CONTEXT);
  NAMED(CUDA_ERROR_INVALID_HANDLE);
  NAMED(CUDA_ERROR_ILLEGAL_ADDRESS);
  return *name = nullptr, CUDA_ERROR_INVALID_VALUE;
}

EXPORT CUresult cuDeviceGetCount(int* count) {
  STARTED;
  return *count = device_count(), CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  STARTED;
  if (ordinal < 0 || ordinal >= device_count()) return CUDA_ERROR_INVALID_DEVICE;
  return *device = ordinal, CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  STARTED;
  std::memset(uuid, 'a' + device, sizeof *uuid);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  STARTED;
  if (device < 0 || device >= kDevices) return CUDA_ERROR_INVALID_DEVICE;
  ++machine.counts["contexts on " + std::to_string(device)];
  return *context = &contexts[device], CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPushCurrent(CUcontext context) {
  STARTED;
  if (context == nullptr || context_depth == std::ssize(context_stack))
    return CUDA_ERROR_INVALID_CONTEXT;
  return context_stack[context_depth++] = context, CUDA_SUCCESS;
}

EXPORT CUresult cuCtxSetCurrent(CUcontext context) {
  STARTED;
  if (context_depth > 0) --context_depth;
  if (context != nullptr) context_stack[context_depth++] = context;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPopCurrent(CUcontext* context) {
  IN_CONTEXT;
  return *context = context_stack[--context_depth], CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetDevice(CUdevice* device) {
  IN_CONTEXT;
  return *device = device_now(), CUDA_SUCCESS;
}

EXPORT CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  IN_CONTEXT;
  wait_for_kernels(lock, device_now());
  return invalid_unless(flags == 0 && peer->device != device_now());
}

EXPORT CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

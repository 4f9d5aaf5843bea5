#pragma once

// Streams and events.

#include "contexts.hpp"

EXPORT CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  IN_CONTEXT;
  *stream = reinterpret_cast<CUstream>(make_stream(device_now()));
  // Blocking streams, which wait for the default one, are not modelled.
  return invalid_unless(flags == CU_STREAM_NON_BLOCKING);
}

EXPORT CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  IN_CONTEXT;
  return *lowest = 0, *highest = -5, CUDA_SUCCESS;
}

EXPORT CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  IN_CONTEXT;
  *stream = reinterpret_cast<CUstream>(make_stream(device_now()));
  return invalid_unless(flags == CU_STREAM_NON_BLOCKING);
}

EXPORT CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  IN_CONTEXT;
  *id = reinterpret_cast<uintptr_t>(stream_of(handle, device_now()));
  return *id != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

// Of a capture, only what it does to events is modelled.
EXPORT CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode) {
  IN_CONTEXT;
  Stream* stream = stream_of(handle, device_now());
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  return stream->capturing = true, CUDA_SUCCESS;
}

EXPORT CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  IN_CONTEXT;
  Stream* stream = stream_of(handle, device_now());
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  *graph = nullptr;
  return std::exchange(stream->capturing, false) ? CUDA_SUCCESS
                                                 : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

EXPORT CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  IN_CONTEXT;
  Stream* stream = stream_of(handle, device_now());
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  *status = stream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamSynchronize(CUstream handle) {
  if (machine.started_by != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  Lock lock(machine.mutex);
  if (context_depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  Stream* stream = stream_of(handle, device_now());
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  note_unsafe_call();
  // A stream that reports a failure has no work left.
  int fault = enter(__func__);
  fault != 0 ? stream->queue.clear() : drain(lock, *stream);
  return static_cast<CUresult>(fault);
}

// The function runs under the machine's lock, so one that calls the driver hangs.
EXPORT CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* argument) {
  IN_CONTEXT;
  Stream* stream = stream_of(handle, device_now());
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  return enqueue(*stream, [=] { function(argument); }), CUDA_SUCCESS;
}

EXPORT CUresult cuEventCreate(CUevent* event, unsigned) {
  IN_CONTEXT;
  return *event = reinterpret_cast<CUevent>(make_event(device_now())), CUDA_SUCCESS;
}

EXPORT CUresult cuEventRecord(CUevent handle, CUstream on) {
  IN_CONTEXT;
  auto* event = reinterpret_cast<Event*>(handle);
  Stream* stream = machine.events.contains(event) ? stream_of(on, event->device) : nullptr;
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  return record(*event, *stream), CUDA_SUCCESS;
}

EXPORT CUresult cuEventQuery(CUevent handle) {
  STARTED;
  auto* event = reinterpret_cast<Event*>(handle);
  if (!machine.events.contains(event)) return CUDA_ERROR_INVALID_HANDLE;
  note_unsafe_call();
  // Asking about a captured event fails, and spoils the capture.
  if (event->stream && std::exchange(event->stream->capturing, false))
    return CUDA_ERROR_CAPTURED_EVENT;
  return has_happened(*event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

EXPORT CUresult cuEventDestroy(CUevent event) {
  STARTED;
  return destroy_event(reinterpret_cast<Event*>(event)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

"""What Dask calls to start CUDA in a worker, and before it moves device memory."""

import ctypes
import functools

from tensorferry.compat.ucxx.exceptions import UCXNoDeviceError


def ensure_cuda_context(device_id: int = 0) -> None:
    """Make the device's primary context the current one of this thread."""
    _call("cuCtxSetCurrent", _primary_context(device_id))


def synchronize_default_stream(device_id: int = 0) -> None:
    ensure_cuda_context(device_id)
    _call("cuStreamSynchronize", None)


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UCXNoDeviceError(f"CUDA's driver cannot be loaded: {error}") from None


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise UCXNoDeviceError(f"{name} failed with CUDA error {status}")

"""Making the array that a ``Spec`` describes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import _native
from tensorferry._buffers import devices, dtypes, emulated, torch_storage
from tensorferry._buffers.device_array import DeviceArray
from tensorferry._buffers.spec import Bytes, Spec, private_bytes
from tensorferry._buffers.view import view_of
from tensorferry._errors import InvalidArgumentError, OutOfMemoryError, UnavailableError

_BYTE = np.dtype(np.uint8)


def new_array(spec: Spec, allocator: Callable[[int], Bytes] = private_bytes) -> Any:
    """A new array. ``allocator`` is for host memory."""
    if spec.nbytes >= 1 << 62:
        raise OutOfMemoryError(f"cannot allocate {spec.nbytes} bytes")
    if not devices.is_real(spec.device):
        return array_over(spec, allocator(spec.nbytes))
    dtype = spec.native_dtype()
    if dtypes.is_torch_dtype(dtype):
        return _empty_tensor(spec.shape, dtype, spec.device)
    placement = devices.placement_on(spec.device)
    memory = _native.DeviceMemory(placement[:2], spec.nbytes)
    return _wrap(spec, DeviceArray._over(memory, placement, memory.address, spec.shape, dtype))


def array_over(
    spec: Spec, memory: Any, offset: int = 0, strides: tuple[int, ...] | None = None
) -> Any:
    """An array of that kind on part of a contiguous one. Offset and strides are in bytes."""
    dtype = spec.native_dtype()
    torch: Any = dtypes.optional_module("torch") if dtypes.is_torch_dtype(dtype) else None
    if devices.is_real(spec.device) and not (torch and isinstance(memory, torch.Tensor)):
        return _over_device(spec, memory, offset, strides, torch)
    if torch is None:
        if not isinstance(memory, np.ndarray):
            memory = memory.reshape(-1).view(dtypes.to_torch("uint8")).numpy()
        return np.ndarray(spec.shape, dtype, _flat_bytes(memory), offset, strides)
    if isinstance(memory, np.ndarray):
        memory = torch_storage.tensor_over(torch, _flat_bytes(memory))
    if spec.device != "cpu" and memory.is_cpu:
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory.untyped_storage())
        memory = emulated.labelled(whole, spec.device)
    if spec.nbytes == 0:
        return torch.empty(spec.shape, dtype=dtype, device=memory.device)
    tensor = torch.empty(0, dtype=dtype, device=memory.device)
    steps = [stride // spec.itemsize for stride in strides or ()]
    return tensor.set_(memory.untyped_storage(), offset // spec.itemsize, spec.shape, steps)


def _over_device(
    spec: Spec, memory: Any, offset: int, strides: tuple[int, ...] | None, torch: Any
) -> Any:
    view = view_of(memory)
    if view.placement is None:
        raise InvalidArgumentError(f"an array on {spec.device} cannot lie in host memory")
    if torch is not None:
        flat = DeviceArray._over(view, view.placement, view.address, (view.spec.nbytes,), _BYTE)
        return array_over(spec, torch.from_dlpack(flat), offset, strides)
    address, dtype = view.address + offset, spec.native_dtype()
    return _wrap(spec, DeviceArray._over(view, view.placement, address, spec.shape, dtype, strides))


def _wrap(spec: Spec, array: DeviceArray) -> Any:
    cupy: Any = dtypes.optional_module("cupy") if spec.cupy else None
    if cupy is None:
        return array
    if array.dtype.isbuiltin == 1:
        return cupy.asarray(array)
    # CuPy takes the type from the interface's `typestr`, which has no fields and no bfloat16.
    size = array.dtype.itemsize
    plain = np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")
    return cupy.asarray(array._viewed_as(plain)).view(array.dtype)


def _empty_tensor(shape: tuple[int, ...], dtype: Any, device: str) -> Any:
    torch: Any = dtypes.optional_module("torch")
    if device.startswith("npu"):
        dtypes.optional_module("torch_npu")
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        failure = f"torch.empty on {device} failed: {str(error).strip()[:300]}"
        if "out of memory" in failure:
            raise OutOfMemoryError(f"{failure}; free some device memory") from None
        raise UnavailableError(
            f"{failure}; pass a destination, install a torch for that device, or for an NPU "
            "start the process with `tensorferry run --emulate-npu N`"
        ) from None


def _flat_bytes(array: NDArray[Any]) -> Bytes:
    return array.reshape(-1).view(np.uint8)

"""Memory of the emulated NPU: host memory that carries the label ``npu:N``."""

import ctypes
import os
from typing import Any

from tensorferry._buffers import dtypes
from tensorferry._errors import UnavailableError

VARIABLE = "TENSORFERRY_EMULATE_NPU"

_DLPACK_EXTENSION_DEVICE = 12
_DLPACK_DEVICE_OFFSET = 8

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_count() -> int:
    """Zero where nothing is emulated."""
    count = os.environ.get(VARIABLE, "")
    return int(count) if count.isdecimal() else 0


def is_emulated(device: str) -> bool:
    """Whether memory on this device is really the host's."""
    return device.startswith("npu") and device_count() > 0


def labelled(host_tensor: Any, device: str) -> Any:
    """The memory of a flat CPU tensor, as a tensor on an emulated device.

    An index that this process lacks becomes that of its current device.
    """
    torch: Any = dtypes.optional_module("torch")
    if not (is_emulated(device) and hasattr(torch, "npu")):
        raise UnavailableError(
            f"the tensor is on {device}, which this process lacks: pass a destination, "
            "or start the process with `tensorferry run --emulate-npu N`"
        )
    index = torch.device(device).index
    if index is None or index >= device_count():
        index = torch.npu.current_device()
    capsule = torch._C._to_dlpack(host_tensor)
    where = _capsule_pointer(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET
    (ctypes.c_int32 * 2).from_address(where)[:] = [_DLPACK_EXTENSION_DEVICE, index]
    return torch._C._from_dlpack(capsule)

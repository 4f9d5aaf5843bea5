"""The names of devices and streams, as users and as the native code know them."""

import operator
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry import _native
from tensorferry._buffers import emulated
from tensorferry._errors import InvalidArgumentError, UnavailableError

# The device kinds, as DLPack numbers them.
KINDS = {"cuda": 2, "npu": 12}
DEFAULT_STREAM = 0

_NAMES = {number: name for name, number in KINDS.items()}
_NAME = re.compile(r"(cpu|cuda|npu)(?::(\d{1,9}))?")


class DevicePlacement(NamedTuple):
    """The device that memory is on, and the stream whose queued work comes before a transfer."""

    kind: int
    device_index: int
    stream: int | None = DEFAULT_STREAM  # None if the caller sees to the wait.
    # An allocator reuses a freed block at once, while work on this stream may still write to it.
    allocation_stream: int | None = None

    @property
    def device(self) -> str:
        return f"{_NAMES[self.kind]}:{self.device_index}"


def checked_name(device: object) -> str:
    """Return the checked name of a device given as text or a ``torch.device``."""
    match = _NAME.fullmatch(str(device))
    if match is None:
        raise InvalidArgumentError(f"a device is 'cpu', 'cuda:N' or 'npu:N', not {device!r}")
    return "cpu" if match[1] == "cpu" else match[0]


def is_real(device: str) -> bool:
    """Whether the CPU cannot touch its memory."""
    return device != "cpu" and not emulated.is_emulated(device)


def unsupported(device: object) -> UnavailableError:
    return UnavailableError(
        f"memory on device {device} cannot be moved: copy it to the CPU, a CUDA GPU or an NPU"
    )


def placement_on(device: str, address: int = 0) -> DevicePlacement:
    """Without an index, it is the device that holds ``address``, or else the current one."""
    name, _, index = device.partition(":")
    if name not in KINDS:
        raise unsupported(device)
    kind = KINDS[name]
    if index:
        return DevicePlacement(kind, int(index))
    holder = _native.device_holding(address)
    return (
        DevicePlacement(*holder)
        if holder[0] == kind
        else DevicePlacement(kind, _native.current_device(kind) or 0)
    )


def holding(address: int) -> str:
    """The device whose memory this is. It loads no driver: one that is not loaded owns nothing."""
    kind, index = _native.device_holding(address)
    return DevicePlacement(kind, index).device if kind in _NAMES else "cpu"


def any_holds(addresses: NDArray[np.uint64]) -> bool:
    return _native.any_driver_loaded() and any(holding(at) != "cpu" for at in addresses.tolist())


def stream_handle(stream: object) -> int:
    """Convert a number, or a stream of torch, torch_npu, CuPy, cuda.core or cuda.bindings."""
    for attribute in ("cuda_stream", "npu_stream", "ptr"):
        if hasattr(stream, attribute):
            stream = getattr(stream, attribute)
            break
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    if hasattr(stream, "getPtr"):
        stream = int(stream)  # type: ignore[call-overload]
    try:
        handle = operator.index(stream)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"expected a stream or its handle, not {type(stream).__name__}") from None
    if not 0 <= handle < 1 << 64:
        raise InvalidArgumentError(f"{handle} is not the handle of a stream")
    return handle

"""Buffer objects, each with a host copy and a device copy that only ``sync`` connects."""

import mmap
import operator
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from tensorferry.apps._cpu.fifo import Bytes
from tensorferry.apps._errors import AppRunError
from tensorferry.apps._xrt import enums
from tensorferry.apps._xrt.devices import device
from tensorferry.apps._xrt.enums import xclBOSyncDirection

_TOWARDS_DEVICE = (
    xclBOSyncDirection.XCL_BO_SYNC_BO_TO_DEVICE,
    xclBOSyncDirection.XCL_BO_SYNC_BO_GMIO_TO_AIE,
)


def _zeroed_pages(size: int) -> Bytes:
    """Page-aligned like XRT's buffers, which also lets direct file reads land in them."""
    memory = np.zeros(size + mmap.PAGESIZE, np.uint8)
    start = -memory.ctypes.data % mmap.PAGESIZE
    return memory[start : start + size]


class bo:
    """A buffer object: ``bo(device, size, flags, group)``, or ``bo(parent, size, offset)``."""

    flags = enums.flags
    normal = enums.flags.normal
    cacheable = enums.flags.cacheable
    device_only = enums.flags.device_only
    host_only = enums.flags.host_only
    p2p = enums.flags.p2p
    svm = enums.flags.svm

    _host: Bytes | None
    _device: Bytes

    @overload
    def __init__(self, device: device, size: int, flags: int, group: int, /) -> None: ...
    @overload
    def __init__(self, parent: "bo", size: int, offset: int, /) -> None: ...
    def __init__(self, owner: "device | bo", size: int, /, *placement: int) -> None:
        size = operator.index(size)
        if size <= 0:
            raise AppRunError(f"a buffer cannot have the size {size}: Invalid argument")
        if isinstance(owner, bo) and len(placement) == 1:
            part = owner._range(size, placement[0], "sub buffer size and offset")
            self._host = None if owner._host is None else owner._host[part]
            self._device = owner._device[part]
        elif isinstance(owner, device) and len(placement) == 2:
            if placement[1] < 0:
                raise AppRunError(f"there is no memory group {placement[1]}: Invalid argument")
            self._host = None if placement[0] & self.device_only else _zeroed_pages(size)
            self._device = _zeroed_pages(size)
        else:
            raise TypeError("expected bo(device, size, flags, group) or bo(parent, size, offset)")

    def _range(self, size: int, offset: int, complaint: str) -> slice:
        size, offset = operator.index(size), operator.index(offset)
        if size < 0 or offset < 0 or offset + size > self.size():
            raise AppRunError(
                f"{complaint}: Invalid argument ({size} bytes at {offset}, of {self.size()})"
            )
        return slice(offset, offset + size)

    def _host_copy(self) -> Bytes:
        if self._host is None:
            raise AppRunError("a device_only buffer has no host memory")
        return self._host

    def size(self) -> int:
        return len(self._device)

    def address(self) -> int:
        """The address of the device copy."""
        return self._device.ctypes.data

    def map(self) -> memoryview:
        """The host copy."""
        return self._host_copy().data

    def write(self, data: Any, offset: int) -> None:
        """Put the bytes of ``data`` into the host copy."""
        source = np.frombuffer(memoryview(data).tobytes(), np.uint8)
        part = self._range(len(source), offset, "attempting to write past buffer size")
        self._host_copy()[part] = source

    def read(self, size: int, offset: int) -> NDArray[np.int8]:
        """A copy of some bytes of the host copy."""
        part = self._range(size, offset, "attempting to read past buffer size")
        return self._host_copy()[part].astype(np.int8)

    def sync(self, direction: xclBOSyncDirection, size: int | None = None, offset: int = 0) -> None:
        """Copy a range, by default all, from the host copy to the device copy or back."""
        size = self.size() - offset if size is None else size
        part = self._range(size, offset, "attempting to sync past buffer size")
        if xclBOSyncDirection(direction) in _TOWARDS_DEVICE:
            self._device[part] = self._host_copy()[part]
        else:
            self._host_copy()[part] = self._device[part]

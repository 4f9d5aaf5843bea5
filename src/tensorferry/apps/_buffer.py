"""NumPy arrays over buffer objects."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tensorferry._buffers.subclasses import ignore_attributes
from tensorferry.apps import pyxrt
from tensorferry.apps._errors import AppRunError

_FREED = "<Freed buffer object>"


def _address(array: np.ndarray[Any, Any]) -> int:
    return int(array.__array_interface__["data"][0])


class Allocation:
    """What a buffer and all its views share, so that freeing one frees them all."""

    def __init__(self, bo: Any, cacheable: bool, start: int, size: int) -> None:
        self.bo = bo
        self.cacheable = cacheable
        self.start = start
        self.size = size
        self.freed = False
        # The vendor's mapping dies with its bo. Holding it while any view lives means that a
        # stale reference sees old bytes instead of crashing.
        self._memory_owner = bo

    def free(self) -> None:
        self.bo, self.freed = None, True


def _plain(value: Any) -> Any:
    """``value`` with each buffer in it checked, and replaced by an ordinary array."""
    if isinstance(value, PynqBuffer):
        value._check_live()
        return np.asarray(value)
    if type(value) in (list, tuple):
        return type(value)(_plain(item) for item in value)
    return value


def _guarded(name: str) -> Callable[..., Any]:
    method = getattr(np.ndarray, name)

    def guarded(self: "PynqBuffer", *args: Any, **kwargs: Any) -> Any:
        self._check_live()
        return method(self, *args, **kwargs)

    guarded.__name__, guarded.__doc__ = name, method.__doc__
    return guarded


class PynqBuffer(np.ndarray[Any, Any]):
    """An array over the host side of a device buffer, made by ``AppRunner.allocate``.

    Views belong to the same buffer. Copies and the results of arithmetic belong to none.
    """

    _allocation: Allocation | None = None

    def __new__(cls, *args: Any, cacheable: bool = False, bo: Any = 0, **kwargs: Any) -> Self:
        self = super().__new__(cls, *args, **kwargs)
        self._allocation = Allocation(bo or None, bool(cacheable), _address(self), self.nbytes)
        return self

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, PynqBuffer) and (allocation := source._allocation):
            source._check_live()
            if 0 <= _address(self) - allocation.start < allocation.size:
                self._allocation = allocation

    @property
    def bo(self) -> Any:
        """The buffer object, or None for a copy or a freed buffer."""
        return self._allocation.bo if self._allocation else None

    @property
    def cacheable(self) -> bool:
        return self._allocation is not None and self._allocation.cacheable

    def sync_to_npu(self) -> None:
        """Send the whole buffer to the device, even if this array is a slice of it."""
        self._live_allocation().bo.sync(pyxrt.xclBOSyncDirection.XCL_BO_SYNC_BO_TO_DEVICE)

    def sync_from_npu(self) -> None:
        """Fetch the whole buffer from the device, even if this array is a slice of it."""
        self._live_allocation().bo.sync(pyxrt.xclBOSyncDirection.XCL_BO_SYNC_BO_FROM_DEVICE)

    def free_memory(self) -> None:
        """End the use of this buffer and its views. Its memory goes with the last of them."""
        if self._allocation:
            self._allocation.free()

    @property
    def _is_freed(self) -> bool:
        return self._allocation is not None and self._allocation.freed

    def _check_live(self) -> None:
        if self._is_freed:
            raise AppRunError("this buffer has been freed, by free_memory() or with its AppRunner")

    def _live_allocation(self) -> Allocation:
        self._check_live()
        if self._allocation is None or self._allocation.bo is None:
            raise AppRunError("this array is a copy, not a buffer from AppRunner.allocate()")
        return self._allocation

    def _as_argument(self) -> Any:
        """The buffer object that covers just this array."""
        allocation = self._live_allocation()
        if self.nbytes == allocation.size and (self.flags.c_contiguous or self.flags.f_contiguous):
            return allocation.bo
        if not self.flags.c_contiguous:
            raise AppRunError("a strided view of a buffer cannot be passed to the device")
        return pyxrt.bo(allocation.bo, self.nbytes, _address(self) - allocation.start)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        options = {name: _plain(value) for name, value in kwargs.items()}
        result = getattr(ufunc, method)(*_plain(inputs), **options)
        outputs = kwargs.get("out", ())
        # "buffer += 1" must stay a buffer.
        return outputs[0] if len(outputs) == 1 else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        _plain([*args, *kwargs.values()])
        return super().__array_function__(function, types, args, kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._check_live()
        super().__setitem__(index, _plain(value) if isinstance(value, PynqBuffer) else value)

    __getitem__ = _guarded("__getitem__")
    __reduce_ex__ = _guarded("__reduce_ex__")
    __dlpack__ = _guarded("__dlpack__")
    fill = _guarded("fill")
    item = _guarded("item")
    tobytes = _guarded("tobytes")
    tofile = _guarded("tofile")
    tolist = _guarded("tolist")

    def __repr__(self) -> str:
        return _FREED if self._is_freed else super().__repr__()

    def __str__(self) -> str:
        return _FREED if self._is_freed else super().__str__()


ignore_attributes(PynqBuffer, "_allocation")

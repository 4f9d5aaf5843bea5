"""An array in device memory, for programs that have neither torch nor CuPy."""

import math
from typing import Any, Self

import numpy as np

from tensorferry import _native
from tensorferry._buffers import devices, dtypes


class DeviceArray:
    """What ``engine.empty(..., device=)`` returns for a NumPy dtype.

    It goes wherever an array does, and has no arithmetic: ``torch.from_dlpack`` and
    ``cupy.asarray`` take it without a copy.
    """

    __slots__ = ("__weakref__", "_address", "_dtype", "_keeper", "_placement", "_shape", "_strides")

    _address: int
    _dtype: np.dtype[Any]
    _keeper: object
    _placement: devices.DevicePlacement
    _shape: tuple[int, ...]
    _strides: tuple[int, ...]

    def __init__(self) -> None:
        raise TypeError("a DeviceArray comes from engine.empty(shape, dtype, device=...)")

    @classmethod
    def _over(
        cls,
        keeper: object,
        placement: devices.DevicePlacement,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None = None,
    ) -> Self:
        array = cls.__new__(cls)
        array._keeper, array._placement, array._address = keeper, placement, address
        array._shape, array._dtype = shape, dtype
        array._strides = strides or dense_strides(shape, dtype.itemsize)
        return array

    def _viewed_as(self, dtype: np.dtype[Any]) -> Self:
        return self._over(self, self._placement, self._address, self._shape, dtype, self._strides)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def device(self) -> str:
        return self._placement.device

    @property
    def address(self) -> int:
        return self._address

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def to_numpy(self) -> np.ndarray[Any, Any]:
        """A copy on the host."""
        array = np.empty(self._shape, self._dtype)
        _native.copy(array, self)
        return array

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._placement.kind != devices.KINDS["cuda"]:
            raise AttributeError("__cuda_array_interface__")
        return {
            "version": 3,
            "shape": self._shape,
            "strides": self._strides,
            "typestr": self._dtype.str,
            "data": (self._address, False),
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._placement[:2]

    def __dlpack__(self, *, stream: object = None, **options: Any) -> Any:
        # No stream has to wait: a transfer's bytes have landed by the time it is done.
        steps = [stride // self._dtype.itemsize for stride in self._strides]
        return _native.export_dlpack(
            self._address,
            self._shape,
            steps,
            dtypes.to_dlpack(self._dtype),
            self._placement[:2],
            self,
        ).__dlpack__(**options)

    def __reduce__(self) -> Any:
        raise TypeError("a DeviceArray cannot be pickled or copied: send a ticket, or to_numpy()")

    def __repr__(self) -> str:
        return f"<DeviceArray {self._dtype}{list(self._shape)} on {self.device}>"


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

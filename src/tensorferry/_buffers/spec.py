"""What it takes to make an array like another one."""

import json
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorferry import _native
from tensorferry._buffers import devices, dtypes
from tensorferry._errors import InvalidArgumentError

Bytes: TypeAlias = NDArray[np.uint8]

_HUGE_PAGE = 2 << 20
_MAX_AXES = 64
_BYTE = np.dtype(np.uint8)


def private_bytes(nbytes: int) -> Bytes:
    if nbytes >= _HUGE_PAGE:
        return _native.allocate_private(nbytes)
    return np.empty(nbytes, np.uint8)


@dataclass(frozen=True, slots=True)
class Spec:
    shape: tuple[int, ...]
    dtype: dtypes.TypeName
    itemsize: int
    torch: bool = False
    device: str = "cpu"
    cupy: bool = False

    @classmethod
    def of(cls, shape: int | Iterable[int], dtype: Any, device: object = "cpu") -> Self:
        """Build a spec from the arguments of an ``empty`` call."""
        try:
            sizes: tuple[int, ...] = (operator.index(shape),)  # type: ignore[arg-type]
        except TypeError:
            sizes = tuple(map(operator.index, shape))  # type: ignore[arg-type]
        if any(size < 0 for size in sizes):
            raise InvalidArgumentError(f"the shape {sizes} has a negative size")
        name = devices.checked_name(device)
        if dtypes.is_torch_dtype(dtype):
            return cls(sizes, dtypes.name_of_torch(dtype), dtype.itemsize, True, name)
        numpy_dtype = dtypes.to_numpy(dtype) if isinstance(dtype, str) else np.dtype(dtype)
        element = numpy_dtype.base
        sizes += numpy_dtype.shape
        return cls(sizes, dtypes.name_of_numpy(element), element.itemsize, device=name)

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        shape, dtype, itemsize, torch, device, *marks = fields
        if not all(type(size) is int and size >= 0 for size in [*shape, itemsize]):
            raise ValueError("a size is not a whole number")
        # Zeros aside, since even an empty array must have strides that fit.
        if len(shape) > _MAX_AXES or math.prod(size or 1 for size in [*shape, itemsize]) >> 62:
            raise ValueError("a shape is too large")
        if type(torch) is not bool or not isinstance(dtype, str | list):
            raise ValueError("a type is impossible")
        device = devices.checked_name(device)
        if devices.is_real(device):
            device = device.partition(":")[0]  # A peer's index means nothing here.
        return cls(tuple(shape), dtype, itemsize, torch, device, marks == ["cupy"])

    def to_json(self) -> list[Any]:
        marks = ["cupy"] if self.cupy else []
        return [self.shape, self.dtype, self.itemsize, self.torch, self.device, *marks]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def holds_the_same_as(self, other: "Spec") -> bool:
        # Through JSON, as a structure's fields are tuples here and lists from a peer.
        return self.shape == other.shape and (
            self.dtype == other.dtype or json.dumps(self.dtype) == json.dumps(other.dtype)
        )

    def native_dtype(self) -> Any:
        """torch's if it came from torch and torch is installed, and otherwise NumPy's."""
        dtype = dtypes.to_torch(self.dtype) if self.torch else None
        if dtype is None:
            dtype = dtypes.to_numpy(self.dtype)
        if dtype.itemsize != self.itemsize:
            raise InvalidArgumentError(f"{self.dtype} does not have {self.itemsize} bytes here")
        return dtype

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

"""What it takes to make an array like another one."""

import json
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorferry import _native
from tensorferry._buffers import dtypes, emulated
from tensorferry._errors import InvalidArgumentError, OutOfMemoryError

Bytes: TypeAlias = NDArray[np.uint8]

_HUGE_PAGE = 2 << 20
_MAX_AXES = 64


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

    @classmethod
    def of(cls, shape: int | Iterable[int], dtype: Any) -> Self:
        """From the arguments of an ``empty`` call."""
        try:
            sizes: tuple[int, ...] = (operator.index(shape),)  # type: ignore[arg-type]
        except TypeError:
            sizes = tuple(map(operator.index, shape))  # type: ignore[arg-type]
        if any(size < 0 for size in sizes):
            raise InvalidArgumentError(f"the shape {sizes} has a negative size")
        if dtypes.is_torch_dtype(dtype):
            return cls(sizes, dtypes.name_of_torch(dtype), dtype.itemsize, torch=True)
        numpy_dtype = dtypes.to_numpy(dtype) if isinstance(dtype, str) else np.dtype(dtype)
        element = numpy_dtype.base
        return cls(sizes + numpy_dtype.shape, dtypes.name_of_numpy(element), element.itemsize)

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        shape, dtype, itemsize, torch, device = fields
        if not all(type(size) is int and size >= 0 for size in [*shape, itemsize]):
            raise ValueError("a size is not a whole number")
        # Zeros aside, since even an empty array must have strides that fit.
        if len(shape) > _MAX_AXES or math.prod(size or 1 for size in [*shape, itemsize]) >> 62:
            raise ValueError("a shape is too large")
        if type(torch) is not bool or not isinstance(dtype, str | list):
            raise ValueError("a type is impossible")
        return cls(tuple(shape), dtype, itemsize, torch, str(device))

    def to_json(self) -> list[Any]:
        return [self.shape, self.dtype, self.itemsize, self.torch, self.device]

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

    def allocate(self, allocator: Callable[[int], Bytes] = private_bytes) -> Any:
        if self.nbytes >= 1 << 62:
            raise OutOfMemoryError(f"cannot allocate {self.nbytes} bytes")
        return self.over(allocator(self.nbytes))

    def over(self, memory: Any, offset: int = 0, strides: tuple[int, ...] | None = None) -> Any:
        """An array of this kind on part of a contiguous one. Offset and strides are in bytes."""
        dtype = self.native_dtype()
        torch: Any = dtypes.optional_module("torch") if dtypes.is_torch_dtype(dtype) else None
        if torch is None:
            if not isinstance(memory, np.ndarray):
                memory = memory.reshape(-1).view(dtypes.to_torch("uint8")).numpy()
            return np.ndarray(self.shape, dtype, _flat_bytes(memory), offset, strides)
        if isinstance(memory, np.ndarray):
            memory = torch.from_numpy(_flat_bytes(memory))
        if self.device != "cpu" and memory.is_cpu:
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory.untyped_storage())
            memory = emulated.labelled(whole, self.device)
        if self.nbytes == 0:
            return torch.empty(self.shape, dtype=dtype, device=memory.device)
        tensor = torch.empty(0, dtype=dtype, device=memory.device)
        steps = [stride // self.itemsize for stride in strides or ()]
        return tensor.set_(memory.untyped_storage(), offset // self.itemsize, self.shape, steps)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _flat_bytes(array: NDArray[Any]) -> Bytes:
    return array.reshape(-1).view(np.uint8)

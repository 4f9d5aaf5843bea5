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
from tensorferry._buffers import devices, dtypes, emulated, torch_storage
from tensorferry._buffers.device_array import DeviceArray
from tensorferry._errors import InvalidArgumentError, OutOfMemoryError, UnavailableError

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
        """From the arguments of an ``empty`` call."""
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

    def allocate(self, allocator: Callable[[int], Bytes] = private_bytes) -> Any:
        """A new array. ``allocator`` is for host memory."""
        if self.nbytes >= 1 << 62:
            raise OutOfMemoryError(f"cannot allocate {self.nbytes} bytes")
        if not devices.is_real(self.device):
            return self.over(allocator(self.nbytes))
        dtype = self.native_dtype()
        if dtypes.is_torch_dtype(dtype):
            return _empty_tensor(self.shape, dtype, self.device)
        placement = devices.placement_on(self.device)
        memory = _native.DeviceMemory(placement[:2], self.nbytes)
        return self._wrap(DeviceArray._over(memory, placement, memory.address, self.shape, dtype))

    def over(self, memory: Any, offset: int = 0, strides: tuple[int, ...] | None = None) -> Any:
        """An array of this kind on part of a contiguous one. Offset and strides are in bytes."""
        dtype = self.native_dtype()
        torch: Any = dtypes.optional_module("torch") if dtypes.is_torch_dtype(dtype) else None
        if devices.is_real(self.device) and not (torch and isinstance(memory, torch.Tensor)):
            return self._over_device(memory, offset, strides, torch)
        if torch is None:
            if not isinstance(memory, np.ndarray):
                memory = memory.reshape(-1).view(dtypes.to_torch("uint8")).numpy()
            return np.ndarray(self.shape, dtype, _flat_bytes(memory), offset, strides)
        if isinstance(memory, np.ndarray):
            memory = torch_storage.tensor_over(torch, _flat_bytes(memory))
        if self.device != "cpu" and memory.is_cpu:
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory.untyped_storage())
            memory = emulated.labelled(whole, self.device)
        if self.nbytes == 0:
            return torch.empty(self.shape, dtype=dtype, device=memory.device)
        tensor = torch.empty(0, dtype=dtype, device=memory.device)
        steps = [stride // self.itemsize for stride in strides or ()]
        return tensor.set_(memory.untyped_storage(), offset // self.itemsize, self.shape, steps)

    def _over_device(
        self, memory: Any, offset: int, strides: tuple[int, ...] | None, torch: Any
    ) -> Any:
        from tensorferry._buffers.view import view_of  # It is built on this module.

        view = view_of(memory)
        if view.placement is None:
            raise InvalidArgumentError(f"an array on {self.device} cannot lie in host memory")
        if torch is not None:
            flat = DeviceArray._over(view, view.placement, view.address, (view.spec.nbytes,), _BYTE)
            return self.over(torch.from_dlpack(flat), offset, strides)
        address, dtype = view.address + offset, self.native_dtype()
        return self._wrap(
            DeviceArray._over(view, view.placement, address, self.shape, dtype, strides)
        )

    def _wrap(self, array: DeviceArray) -> Any:
        cupy: Any = dtypes.optional_module("cupy") if self.cupy else None
        return array if cupy is None else cupy.asarray(array)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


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

"""One description for every kind of buffer that the verbs take."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import _native
from tensorferry._buffers import dtypes, emulated
from tensorferry._buffers.raw import Buffer
from tensorferry._buffers.spec import Spec
from tensorferry._errors import InvalidArgumentError, UnavailableError

# CPU memory, and CUDA's and ROCm's pinned host memory.
_DLPACK_HOST_DEVICES = (1, 3, 11)


@dataclass(slots=True)
class View:
    """Where an array's elements are. The memory stays valid for as long as the view is held."""

    spec: Spec
    address: int
    strides: tuple[int, ...]  # In bytes.
    keeper: object
    readonly: bool = False
    raw: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def itemsize(self) -> int:
        return self.spec.itemsize

    @property
    def contiguous(self) -> bool:
        expected = self.itemsize
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True

    def reach(self) -> tuple[int, int]:
        """The lowest address touched and the one past the highest."""
        if self.spec.nbytes == 0:
            return self.address, self.address
        ends = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(end for end in ends if end < 0)
        return low, self.address + sum(end for end in ends if end > 0) + self.itemsize

    def elements(self) -> NDArray[np.void]:
        """The same memory as a NumPy array of opaque elements. Not for raw views."""
        return np.asarray(_Elements(self))


class _Elements:
    def __init__(self, view: View) -> None:
        self.view = view
        self.__array_interface__ = {
            "version": 3,
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"|V{view.itemsize}",
            "data": (view.address, view.readonly),
        }


def is_buffer(candidate: object) -> bool:
    if isinstance(candidate, np.ndarray | Buffer | View) or hasattr(candidate, "__dlpack__"):
        return True
    try:
        memoryview(candidate).release()  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def view_of(source: Any, lasting: bool = True) -> View:
    """Describe one buffer. ``lasting``: other Python code will run while the view is in use."""
    if isinstance(source, View):
        return source
    if isinstance(source, np.ndarray | np.generic):
        # The second array makes NumPy refuse to resize the first.
        return _view_of_numpy(np.asarray(source).view(), isinstance(source, np.generic))
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.Tensor):
        return _view_of_torch(torch, source, lasting)
    if isinstance(source, Buffer):
        _require_host(source.device == "cpu" or emulated.is_emulated(source.device), source.device)
        return View(Spec((source.nbytes,), "uint8", 1), source.address, (1,), source, raw=True)
    if hasattr(source, "__dlpack__"):
        return _view_of_dlpack(source)
    _require_host(not hasattr(source, "__cuda_array_interface__"), "cuda")
    try:
        exported = memoryview(source)
    except TypeError:
        raise TypeError(
            "expected an array, a tensor, a Buffer, an object with the buffer protocol or DLPack, "
            f"or a flat list of them, not {type(source).__name__}"
        ) from None
    return _view_of_numpy(np.asarray(exported))


def _require_host(on_host: bool, device: object) -> None:
    if not on_host:
        raise UnavailableError(f"memory on device {device} cannot be moved: copy it to the CPU")


def on_stream(buffers: Any, stream: object) -> Any:
    """A stream has no effect on host memory."""
    return buffers


def _view_of_numpy(array: NDArray[Any], readonly: bool = False) -> View:
    spec = Spec(array.shape, dtypes.name_of_numpy(array.dtype), array.itemsize)
    address, frozen = array.__array_interface__["data"]
    return View(spec, address, array.strides, array, readonly or frozen)


def _view_of_torch(torch: Any, tensor: Any, lasting: bool) -> View:
    device = "cpu" if tensor.is_cpu else str(tensor.device)
    _require_host(device == "cpu" or emulated.is_emulated(device), device)
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise InvalidArgumentError("a sparse, quantized or nested tensor cannot be moved")
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidArgumentError("call resolve_conj() and resolve_neg() on a lazy tensor first")
    itemsize = tensor.element_size()
    spec = Spec(tuple(tensor.shape), dtypes.name_of_torch(tensor.dtype), itemsize, True, device)
    strides = tuple([stride * itemsize for stride in tensor.stride()])
    try:
        storage = tensor.untyped_storage()
        start, size = storage.data_ptr(), storage.nbytes()
    except RuntimeError:
        raise InvalidArgumentError(
            f"a {type(tensor).__name__} has no memory of its own: pass the tensor that it wraps"
        ) from None
    view = View(spec, start + tensor.storage_offset() * itemsize, strides, storage)
    if spec.nbytes > 0 and (start == 0 or view.reach()[1] > start + size):
        raise InvalidArgumentError("the tensor's storage has been freed, or it never had any")
    if lasting and size > 0 and device == "cpu":
        # A NumPy view is the only thing that stops storage.resize_(0) from freeing the memory.
        view.keeper = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    return view


def _view_of_dlpack(source: Any) -> View:
    if hasattr(source, "__dlpack_device__"):
        kind, index = source.__dlpack_device__()
        _require_host(kind in _DLPACK_HOST_DEVICES, f"{int(kind)}:{index} (as DLPack numbers them)")
    address, shape, steps, (code, bits, lanes), readonly, keeper = _native.import_dlpack(source)
    spec = Spec(shape, dtypes.name_of_dlpack(code, bits, lanes), bits // 8)
    return View(spec, address, tuple([step * spec.itemsize for step in steps]), keeper, readonly)


_native.set_viewer(view_of)

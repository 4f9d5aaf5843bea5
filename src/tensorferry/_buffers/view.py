"""One description for every kind of buffer that the verbs take."""

import contextlib
import functools
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import _native
from tensorferry._buffers import aliases, devices, dtypes, subclasses, torch_storage
from tensorferry._buffers.device_array import DeviceArray, dense_strides
from tensorferry._buffers.devices import DevicePlacement
from tensorferry._buffers.raw import Buffer
from tensorferry._buffers.spec import Spec
from tensorferry._errors import InvalidArgumentError

# CPU memory, and CUDA's and ROCm's pinned host memory.
_DLPACK_HOST_DEVICES = (1, 3, 11)
# CUDA's managed memory counts as the device's.
_DLPACK_DEVICES = {2: "cuda", 12: "npu", 13: "cuda"}


@dataclass(slots=True)
class View:
    """Where an array's elements are. The memory stays valid for as long as the view is held."""

    spec: Spec
    address: int
    strides: tuple[int, ...]  # In bytes.
    keeper: object
    readonly: bool = False
    raw: bool = False
    placement: DevicePlacement | None = None  # None on the host, and on the emulated NPU.
    may_fault: bool = False  # A raw address or a mapped file, which only the kernel may touch.
    hold: _native.StorageHold | None = None  # Set if the memory is a torch storage's.
    tensor: Any = None  # The tensor that has that storage.

    @property
    def device(self) -> str:
        return self.spec.device

    @property
    def on_device(self) -> bool:
        return self.placement is not None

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
        if self.on_device:
            raise InvalidArgumentError(f"the CPU cannot touch memory on {self.device}")
        return np.asarray(_Elements(self))

    def begin_write(self) -> None:
        """Call this before, and ``end_write`` after, code that stores at ``address`` itself."""
        if self.hold is not None:
            self.hold.begin_write(self.tensor)

    def end_write(self) -> None:
        if self.hold is not None:
            self.hold.end_write()

    def overlaps(self, other: "View") -> bool:
        # NumPy only does arithmetic on the addresses.
        return np.shares_memory(np.asarray(_Elements(self)), np.asarray(_Elements(other)))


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
    if isinstance(candidate, np.ndarray | Buffer | View):
        return True
    if hasattr(candidate, "__dlpack__") or hasattr(candidate, "__cuda_array_interface__"):
        return True
    try:
        memoryview(candidate).release()  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def view_of(source: Any) -> View:
    """Describe one buffer."""
    if isinstance(source, View):
        return source
    if isinstance(source, np.ndarray | np.generic):
        subclasses.require_plain_array(source)
        # The second array makes NumPy refuse to resize the first.
        return _view_of_numpy(np.asarray(source).view(), isinstance(source, np.generic))
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.Tensor):
        return _view_of_torch(torch, source)
    if isinstance(source, Buffer):
        return _view_of_address(source)
    if isinstance(source, DeviceArray):
        dtype = source.dtype
        spec = Spec(source.shape, dtypes.name_of_numpy(dtype), dtype.itemsize, device=source.device)
        return View(spec, source.address, source._strides, source, placement=source._placement)
    if hasattr(source, "__dlpack__"):
        return _view_of_dlpack(source)
    if hasattr(source, "__cuda_array_interface__"):
        return _view_of_cuda_array(source)
    try:
        exported = memoryview(source)
    except TypeError:
        raise TypeError(
            "expected an array, a tensor, a Buffer, an object with the buffer protocol or DLPack, "
            f"or a flat list of them, not {type(source).__name__}"
        ) from None
    return _view_of_numpy(np.asarray(exported))


def on_stream(buffers: Any, stream: object, *, new: bool = False) -> Any:
    """One buffer or a list of them, to be moved after the work queued on ``stream``, if given.

    Buffers that we have just allocated are ``new``, and wait for their own stream too.
    """
    if stream is None:
        return buffers
    if isinstance(buffers, list | tuple):
        return [_on_stream(buffer, stream, new) for buffer in buffers]
    return _on_stream(buffers, stream, new)


def _on_stream(buffer: object, stream: object, new: bool) -> object:
    view = view_of(buffer)
    if view.placement is None:
        return buffer
    own = view.placement.stream if new else view.placement.allocation_stream
    placement = view.placement._replace(stream=devices.stream_handle(stream), allocation_stream=own)
    return replace(view, placement=placement)


def mark_stream(buffer: object, marks: list[_native.Pending], timeout: float | None) -> View:
    """A view that waits for no stream. The caller waits for ``marks`` in its place.

    They stand for the work queued by now, so kernels that come later do not hold up the view.
    """
    view = view_of(buffer)
    if view.placement is None:
        return view
    if mark := _native.mark_streams(view, timeout):
        marks.append(mark)
    return replace(view, placement=view.placement._replace(stream=None, allocation_stream=None))


def _view_of_address(buffer: Buffer) -> View:
    view = View(
        Spec((buffer.nbytes,), "uint8", 1), buffer.address, (1,), buffer, raw=True, may_fault=True
    )
    return _placed(view, buffer.device) if devices.is_real(buffer.device) else view


def _placed(view: View, device: str, stream: int = devices.DEFAULT_STREAM) -> View:
    """Put it on the device, once the driver has confirmed that its addresses are there."""
    view.placement = devices.placement_on(device, view.address)._replace(stream=stream)
    view.spec = replace(view.spec, device=view.placement.device)
    _native.require_device_memory(view.placement[:2], *view.reach())
    return view


def _view_of_numpy(array: NDArray[Any], readonly: bool = False) -> View:
    spec = Spec(array.shape, dtypes.name_of_numpy(array.dtype), array.itemsize)
    address, frozen = array.__array_interface__["data"]
    view = View(spec, address, array.strides, array, readonly or frozen)
    owner = _native.memory_owner(array)
    if owner is None:
        return view
    if torch := sys.modules.get("torch"):
        _hold_for_alias(view, torch, aliases.tensor_behind(torch, owner))
    return _on_host(view)


def _hold_for_alias(view: View, torch: Any, tensor: Any) -> None:
    if tensor is not None:
        view.hold, view.tensor = torch_storage.hold_around(torch, tensor, *view.reach()), tensor


def _on_host(view: View) -> View:
    """Note whether memory that some other library has allocated may be a mapped file."""
    if (hold := view.hold) is None:
        view.may_fault = _native.may_be_mapped_file(*view.reach())
    elif not hold.anonymous:
        view.may_fault = _native.may_be_mapped_file(hold.address, hold.address + hold.nbytes)
    return view


def _view_of_torch(torch: Any, tensor: Any) -> View:
    device = "cpu" if tensor.is_cpu else str(tensor.device)
    placement = devices.placement_on(device) if devices.is_real(device) else None
    subclasses.require_plain_tensor(torch, tensor)
    if placement is not None and subclasses.has_private_npu_format(tensor):
        raise InvalidArgumentError(
            "the tensor is in a private format of the NPU, such as FRACTAL_NZ, which its strides "
            "do not describe: pass torch_npu.npu_format_cast(tensor, 2), which is in ND"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidArgumentError("call resolve_conj() and resolve_neg() on a lazy tensor first")
    spec, strides, reach = _layout_of_torch(tensor.shape, tensor.stride(), tensor.dtype, device)
    hold = torch_storage.hold(torch, tensor)
    start, offset = hold.address, tensor.storage_offset() * spec.itemsize
    if reach > 0 and (start == 0 or offset + reach > hold.nbytes):
        del hold  # The traceback must not keep the storage from being given memory again.
        raise InvalidArgumentError("the tensor's storage has been freed, or it never had any")
    view = View(spec, start + offset, strides, hold, hold=hold, tensor=tensor)
    if placement is None:
        return _on_host(view)
    current = getattr(torch, tensor.device.type).current_stream(tensor.device)
    view.placement = placement._replace(stream=devices.stream_handle(current))
    return view


@functools.lru_cache(maxsize=1024)
def _layout_of_torch(
    shape: tuple[int, ...], steps: tuple[int, ...], dtype: Any, device: str
) -> tuple[Spec, tuple[int, ...], int]:
    """Return the spec, byte strides and reach, which are most of the cost of a small transfer."""
    spec = Spec(tuple(shape), dtypes.name_of_torch(dtype), dtype.itemsize, True, device)
    strides = tuple([step * spec.itemsize for step in steps])
    return spec, strides, View(spec, 0, strides, None).reach()[1]


def _view_of_dlpack(source: Any) -> View:
    kind, index = source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else (1, 0)
    if kind not in _DLPACK_HOST_DEVICES and kind not in _DLPACK_DEVICES:
        raise devices.unsupported(f"{int(kind)}:{index} (as DLPack numbers them)")
    fields = getattr(source, "__cuda_array_interface__", {}) if kind in _DLPACK_DEVICES else {}
    if fields.get("version", 0) >= 3:
        # From version 3 the interface names its stream. JAX has version 2, which neither waits for
        # the array's values nor holds its memory, and its DLPack does both.
        return _view_of_cuda_array(source)
    address, shape, steps, (code, bits, lanes), readonly, keeper = _native.import_dlpack(source)
    if fields:
        readonly = readonly or bool(fields["data"][1])
    spec = Spec(shape, dtypes.name_of_dlpack(code, bits, lanes), bits // 8)
    view = View(spec, address, tuple([step * spec.itemsize for step in steps]), keeper, readonly)
    if kind in _DLPACK_DEVICES and devices.is_real(_DLPACK_DEVICES[kind]):
        return _placed(view, f"{_DLPACK_DEVICES[kind]}:{index}")
    if torch := sys.modules.get("torch"):
        # A wrapper that exports a new copy each time owns the memory that it gave us.
        with contextlib.suppress(InvalidArgumentError):
            _hold_for_alias(view, torch, aliases.tensor_exported_by(torch, source))
    return _on_host(view)


def _view_of_cuda_array(source: Any) -> View:
    fields = source.__cuda_array_interface__
    if fields.get("mask") is not None:
        raise InvalidArgumentError("a masked array cannot be moved")
    dtype = getattr(source, "dtype", None)  # The interface has no name for bfloat16.
    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(fields["typestr"])
    cupy = type(source).__module__.partition(".")[0] == "cupy"
    spec = Spec(tuple(fields["shape"]), dtypes.name_of_numpy(dtype), dtype.itemsize, cupy=cupy)
    strides = tuple(fields.get("strides") or dense_strides(spec.shape, spec.itemsize))
    address, readonly = fields["data"]
    view = View(spec, address or 0, strides, source, bool(readonly))
    return _placed(view, "cuda", fields.get("stream") or devices.DEFAULT_STREAM)


_native.set_viewer(view_of, dtypes.name_unless_bytes)

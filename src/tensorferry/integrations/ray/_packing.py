"""Takes tensors apart into spans of bytes, one buffer for each device, and puts them together.

Tensors that overlap in one storage travel in one span, so they are tied again on arrival. Every
span becomes a storage of its own, so saving or passing on one tensor does not take the rest along.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from tensorferry import _native
from tensorferry._buffers.device_array import dense_strides
from tensorferry._buffers.spec import Bytes, Spec
from tensorferry._buffers.subclasses import has_private_npu_format, require_plain_tensor
from tensorferry._buffers.torch_storage import tensor_over
from tensorferry._errors import InvalidArgumentError, UnavailableError
from tensorferry._plan.destination import Destination, copying
from tensorferry._plan.manifest import Branch, Leaf, Manifest, Node, whole
from tensorferry._plan.paths import Path
from tensorferry.integrations.ray._source import Source

Tensor: TypeAlias = Any

_NPU_FORMAT_ND = 2
_ALIGNMENT = 64
_PADDING = bytes(_ALIGNMENT)


class Place(NamedTuple):
    """Where a tensor lies. Offset and strides count elements; no strides means contiguous."""

    device: str
    span: int
    offset: int
    strides: tuple[int, ...]
    requires_grad: bool


@dataclass(slots=True)
class PackedBuffer:
    """The spans from one device. Each starts on a multiple of `_ALIGNMENT`."""

    sizes: list[int]
    contents: bytes | Source = b""

    @property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in self.sizes[:-1])]

    @property
    def nbytes(self) -> int:
        return self.offsets[-1] + self.sizes[-1]

    def cut(self, memory: Bytes) -> list[Tensor]:
        """The spans, as tensors of bytes on the packed buffer's memory."""
        spans = zip(self.offsets, self.sizes, strict=True)
        return [tensor_over(torch, memory[start : start + size]) for start, size in spans]


class _Reach(NamedTuple):
    low: int  # Bytes into the storage.
    high: int
    position: int
    tensor: Tensor


def await_all_streams(tensors: Sequence[Tensor]) -> None:
    """Ray's own transports do this, so programs return tensors that any stream is still writing."""
    for device in {tensor.device for tensor in tensors if tensor.device.type != "cpu"}:
        getattr(torch, device.type).synchronize(device)


def take_apart(tensors: Sequence[Tensor]) -> tuple[list[Place], dict[str, list[Tensor]]]:
    """Return each tensor's place, and for each device the tensors whose bytes are its spans."""
    storages: dict[tuple[str, int], list[_Reach]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        reach = _reach_of(position, tensor)
        # Empty tensors have no memory in common, whatever their addresses.
        address = reach.tensor.untyped_storage().data_ptr() if reach.high else -1 - position
        storages[str(tensor.device), address].append(reach)

    places: dict[int, Place] = {}
    spans: dict[str, list[Tensor]] = defaultdict(list)
    for (device, _), reaches in storages.items():
        for group in _overlapping(reaches):
            span, low = _span_of(group)
            for start, _, position, tensor in group:
                offset = 0 if low is None else (start - low) // tensor.itemsize
                strides = () if low is None else tensor.stride()
                grad = tensors[position].requires_grad
                places[position] = Place(device, len(spans[device]), offset, strides, grad)
            spans[device].append(span)
    return [places[position] for position in range(len(tensors))], dict(spans)


def put_together(place: Place, shape: tuple[int, ...], dtype: Any, span: Tensor) -> Tensor:
    if 0 in shape:
        tensor = torch.empty(shape, dtype=dtype, device=span.device)
    else:
        tensor = torch.empty(0, dtype=dtype, device=span.device)
        tensor.set_(span.untyped_storage(), place.offset, shape, place.strides)
    return tensor.requires_grad_() if place.requires_grad else tensor


def fill(
    targets: list[Tensor],
    described: list[tuple[Place, tuple[tuple[int, ...], Any]]],
    spans: dict[str, list[Tensor]],
) -> list[Tensor]:
    """Copy the tensors from their spans, each of which counts as a rank, into the targets."""
    ranks = {(device, n): span for device, each in spans.items() for n, span in enumerate(each)}
    numbers = {key: rank for rank, key in enumerate(ranks)}
    nodes: dict[Path, Node] = {(): Branch("list")}
    for position, (place, (shape, dtype)) in enumerate(described):
        spec = Spec.of(shape, dtype)
        strides = tuple(step * spec.itemsize for step in place.strides)
        nodes[position,] = Leaf(
            spec,
            numbers[place.device, place.span],
            place.offset * spec.itemsize,
            strides or dense_strides(spec.shape, spec.itemsize),
        )
    specs = [Spec((span.nbytes,), "uint8", 1) for span in ranks.values()]
    parts = [(spec, whole(spec, rank)) for rank, spec in enumerate(specs)]
    manifest = Manifest.packed(nodes, parts, len(parts))
    Destination("the object").begin(targets, manifest, []).run(copying(list(ranks.values())))
    return targets


def copy_to_host(spans: list[Tensor], memory: Bytes) -> None:
    padded = []
    for span in spans[:-1]:
        padded.append(span.cpu())
        if gap := -span.nbytes % _ALIGNMENT:
            padded.append(_PADDING[:gap])
    _native.copy(memory, [*padded, spans[-1].cpu()])


def copy_on_device(spans: list[Tensor], packed: PackedBuffer) -> Tensor:
    memory = torch.empty(packed.nbytes, dtype=torch.uint8, device=spans[0].device)
    for span, start, size in zip(spans, packed.offsets, packed.sizes, strict=True):
        if size:
            memory[start : start + size].view(span.dtype).view(span.shape).copy_(span.detach())
    return memory


def device_here(name: str) -> Any:
    """The producer's device if this process has one of that number, or else its current one."""
    if name == "cpu":
        return torch.device(name)
    kind, _, index = name.partition(":")
    module = getattr(torch, kind, None)
    if module is None or not module.is_available():
        raise UnavailableError(
            f"it has tensors on {name}, and this process has no {kind} device: give it one, or "
            'call ray.experimental.set_target_device_for_ref(ref, "cpu") before ray.get'
        )
    known = int(index or 0) < module.device_count()
    return torch.device(name if known else f"{kind}:{module.current_device()}")


def _reach_of(position: int, tensor: Tensor) -> _Reach:
    try:
        require_plain_tensor(torch, tensor)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            f"tensor {position} of the result needs Ray's object store: {error}"
        ) from None
    if has_private_npu_format(tensor):
        tensor = sys.modules["torch_npu"].npu_format_cast(tensor, _NPU_FORMAT_ND)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.nbytes == 0:
        return _Reach(0, 0, position, tensor)
    low = tensor.storage_offset() * tensor.itemsize
    if tensor.is_contiguous():
        high = low + tensor.nbytes
    else:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        high = low + (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
    if high > tensor.untyped_storage().nbytes():
        raise InvalidArgumentError(f"the storage of tensor {position} of the result has been freed")
    return _Reach(low, high, position, tensor)


def _overlapping(reaches: list[_Reach]) -> Iterator[list[_Reach]]:
    first, *others = sorted(reaches)
    group, high = [first], first.high
    for reach in others:
        if reach.low >= high:
            yield group
            group = []
        group.append(reach)
        high = max(high, reach.high)
    yield group


def _span_of(group: list[_Reach]) -> tuple[Tensor, int | None]:
    """Return a group's span and its start in the storage, or None for one tensor in C order."""
    low, high, _, tensor = group[0]
    if len(group) == 1 and (tensor.is_contiguous() or high - low > tensor.nbytes):
        return tensor, None
    low -= low % max(reach.tensor.itemsize for reach in group)
    # Storages that start at one address may differ in size, as those over one NumPy array do.
    _, high, _, tensor = max(group, key=lambda reach: reach.high)
    span = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return span.set_(tensor.untyped_storage(), low, (high - low,), (1,)), low

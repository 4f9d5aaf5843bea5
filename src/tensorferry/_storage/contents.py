"""Tensors as the bytes of a safetensors file, whether they are here or on a group's ranks."""

import itertools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorferry._buffers import Spec, View, view_of
from tensorferry._buffers.device_array import dense_strides
from tensorferry._buffers.spec import Bytes, private_bytes
from tensorferry._errors import FerryError
from tensorferry._plan import batching, tables
from tensorferry._plan.manifest import Leaf
from tensorferry._plan.modules import is_module, state_of
from tensorferry._plan.moves import Moves
from tensorferry._plan.plan import Target, moves_for
from tensorferry._plan.slices import Index, Slice, is_dtensor
from tensorferry._plan.trees import hold
from tensorferry._storage import element_types, header
from tensorferry._storage.element_types import ElementType
from tensorferry._storage.store import Content
from tensorferry._weights.source import Source

_PIECE_BYTES = 16 << 20


def savable(tensors: Any) -> dict[str, Any]:
    """A view of each tensor, apart from DTensors and ``Slice`` objects."""
    if not (isinstance(tensors, Mapping) or is_module(tensors)):
        kind = type(tensors).__name__
        raise TypeError(f"the first argument is a dict of tensors or a module, not {kind}")
    state = state_of(tensors) if is_module(tensors) else tensors
    header.check_count(len(state))
    return {name: _view(name, tensor) for name, tensor in state.items()}


def _view(name: object, tensor: Any) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name is text, not {name!r}")
    if name == header.METADATA:
        raise header.FormatError(f"the format reserves the name {name}")
    if isinstance(tensor, Slice) or is_dtensor(tensor):
        return tensor
    torch = sys.modules.get("torch")
    if isinstance(tensor, np.ndarray) and not tensor.dtype.isnative:
        tensor = tensor.astype(tensor.dtype.newbyteorder("="))
    elif torch is not None and isinstance(tensor, torch.Tensor):
        tensor = tensor.resolve_conj().resolve_neg()
    try:
        return view_of(tensor)
    except (TypeError, FerryError) as error:
        raise type(error)(f"{name!r} cannot be saved: {error}") from None


class _Box(NamedTuple):
    name: str
    start: Index
    shape: Index


class Tensors(ABC):
    def __init__(self, specs: dict[str, Spec]) -> None:
        self.specs = specs
        self._stored = {name: _stored(name, spec) for name, spec in specs.items()}

    def as_file(self, names: list[str], metadata: Mapping[str, str] | None) -> Content:
        entries = header.lay_out({name: self._stored[name] for name in names})
        start, names = header.encode(entries, metadata), [entry.name for entry in entries]
        nbytes = len(start) + sum(entry.nbytes for entry in entries)
        return Content(nbytes, lambda: self._pieces(start, names), self._buffers(start, names))

    def _buffers(self, start: bytes, names: list[str]) -> list[Any] | None:
        return None

    @abstractmethod
    def _fill(self, boxes: list[_Box], arrays: list[Bytes]) -> None:
        """Put each box in its array, in C order."""

    def _pieces(self, start: bytes, names: list[str]) -> Iterator[Bytes]:
        yield np.frombuffer(start, np.uint8)
        sizes = {
            _Box(name, corner, shape): math.prod(shape) * spec.itemsize
            for name in names
            if (spec := self.specs[name]).nbytes
            for corner, shape in batching.boxes(spec.shape, spec.itemsize, _PIECE_BYTES)
        }
        buffers = [private_bytes(min(sum(sizes.values()), _PIECE_BYTES)) for _ in range(2)]
        for boxes, buffer in zip(batching.batches(sizes, _PIECE_BYTES), itertools.cycle(buffers)):
            ends = list(itertools.accumulate(sizes[box] for box in boxes))
            self._fill(boxes, np.split(buffer, ends)[:-1])
            yield buffer[: ends[-1]]


class LocalTensors(Tensors):
    def __init__(self, views: dict[str, Any]) -> None:
        for name, view in views.items():
            if not isinstance(view, View):
                raise header.FormatError(
                    f"{name!r} is a shard of a tensor: pass its ranks as group="
                )
        super().__init__({name: view.spec for name, view in views.items()})
        self._views: dict[str, View] = views

    def _buffers(self, start: bytes, names: list[str]) -> list[Any]:
        return [start, *(self._views[name] for name in names)]

    def _fill(self, boxes: list[_Box], arrays: list[Bytes]) -> None:
        views, to, source = [self._views[box.name] for box in boxes], [], []
        for position, ((_, start, shape), view) in enumerate(zip(boxes, views, strict=True)):
            size = view.itemsize
            offset = sum(index * stride for index, stride in zip(start, view.strides, strict=True))
            to.append(tables.row(position, 0, size, shape, dense_strides(shape, size)))
            source.append(tables.row(position, offset, size, shape, view.strides))
        moves = Moves(tables.table_of(to), tables.table_of(source), np.zeros(len(to), np.int64), [])
        moves.copy(hold(list(arrays), writable=True), hold(list(views)))


class SharedTensors(Tensors):
    """Those of a flat share, which are read from their ranks a piece at a time."""

    def __init__(self, source: Source) -> None:
        nodes = source.manifest.nodes.items()
        self._leaves = {str(path[0]): node for path, node in nodes if isinstance(node, Leaf)}
        self._source = source
        super().__init__({name: leaf.spec for name, leaf in self._leaves.items()})

    def _fill(self, boxes: list[_Box], arrays: list[Bytes]) -> None:
        targets = [
            Target(
                (name,), self._leaves[name], 0, start, shape, (), self.specs[name].itemsize
            ).alone(n)
            for n, (name, start, shape) in enumerate(boxes)
        ]
        moves = moves_for(self._source.manifest, targets, "the group")
        moves.read(hold(list(arrays), writable=True), self._source.read)


def _stored(name: str, spec: Spec) -> tuple[ElementType, tuple[int, ...]]:
    kind = element_types.BY_NAME.get(str(spec.dtype))
    if kind is None:
        raise header.FormatError(f"{name!r} has the dtype {spec.dtype}, which the format lacks")
    shape = kind.stored_shape(spec.shape)
    header.check_shape(name, list(shape))
    return kind, shape

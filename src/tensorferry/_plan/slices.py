"""Arrays that are a box of a larger tensor: a ``Slice``, or a rank's part of a DTensor."""

import functools
import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

from tensorferry._buffers import is_buffer
from tensorferry._errors import InvalidArgumentError

Index: TypeAlias = tuple[int, ...]


class Slice:
    """``array`` is the box that begins at index ``start`` of a tensor of the shape ``shape``.

    ``shape`` is needed only to share it.
    """

    __slots__ = ("_array", "_shape", "_start")

    def __init__(
        self, array: Any, start: Iterable[int], shape: Iterable[int] | None = None
    ) -> None:
        if is_dtensor(array) or not is_buffer(array):
            raise TypeError(f"a Slice holds a plain array or tensor, not a {type(array).__name__}")
        self._array = array
        self._start = _index("start", start)
        self._shape = None if shape is None else _index("shape", shape)

    @property
    def array(self) -> Any:
        return self._array

    @property
    def start(self) -> Index:
        return self._start

    @property
    def shape(self) -> Index | None:
        return self._shape

    def __repr__(self) -> str:
        return f"<Slice at {list(self.start)} of a tensor of the shape {self.shape}>"


def _index(name: str, numbers: Iterable[int]) -> Index:
    try:
        index = tuple(map(operator.index, numbers))
    except TypeError:
        raise TypeError(
            f"a Slice's {name} has an integer for each axis, unlike {numbers!r}"
        ) from None
    if any(number < 0 for number in index):
        raise InvalidArgumentError(f"a Slice's {name} cannot be negative, as {list(index)} is")
    return index


def lies_within(start: Index, size: Index, shape: Index) -> bool:
    """An empty box lies anywhere."""
    if not len(start) == len(size) == len(shape):
        return False
    return 0 in size or all(map(operator.le, map(operator.add, start, size), shape))


def is_dtensor(candidate: object) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(candidate, kind)


def local_part(tensor: Any) -> Slice:
    """This rank's box of a DTensor."""
    local, shape = tensor._local_tensor, tuple(tensor.shape)
    mesh = tensor.device_mesh
    if mesh.get_coordinate() is None:
        return Slice(local.new_empty((0,) * max(len(shape), 1)), (0,) * len(shape), shape)
    size, start = _box(shape, mesh, tuple(mesh.get_coordinate()), tensor.placements)
    if math.prod(size) == local.numel() == 0:
        return Slice(local.new_empty(size), start, shape)
    if local.shape != size:
        raise InvalidArgumentError(
            f"its local shape is {list(local.shape)}, and its placements say {list(size)}"
        )
    return Slice(local, start, shape)


@functools.lru_cache(maxsize=1024)
def _box(shape: Index, mesh: Any, _coordinate: Index, placements: Any) -> tuple[Index, Index]:
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            raise InvalidArgumentError("it is a partial sum: redistribute it first")
        # FSDP2 over tensor parallelism has a strided shard that a later shard makes whole again.
        if (stride := getattr(placement, "split_factor", 1)) > 1:
            later = [
                mesh.size(other)
                for other in range(axis + 1, len(placements))
                if getattr(placements[other], "dim", None) == placement.dim
            ]
            if math.prod(later) != stride:
                raise InvalidArgumentError("its local tensor is not one box: redistribute it first")
    compute = sys.modules["torch.distributed.tensor._utils"].compute_local_shape_and_global_offset
    size, start = compute(shape, mesh, placements)
    return tuple(size), tuple(start)

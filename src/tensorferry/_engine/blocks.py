"""The offsets and lengths of a batch, as the native side wants them."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorferry._errors import InvalidArgumentError

Offsets: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
Column: TypeAlias = NDArray[np.int64]

_LARGEST = (1 << 63) - 1


def columns(
    local_offsets: Offsets, remote_offsets: Offsets, lengths: Offsets | int
) -> tuple[Column, Column, Column]:
    local = _column("local_offsets", local_offsets)
    remote = _column("remote_offsets", remote_offsets)
    one_length = isinstance(lengths, int) or getattr(lengths, "ndim", None) == 0
    sizes = _column("lengths", [lengths] if one_length else lengths)
    if len(local) != len(remote) or (len(sizes) != len(local) and not one_length):
        raise InvalidArgumentError(
            f"a batch has lists of unequal length: {len(local)} local offsets, "
            f"{len(remote)} remote offsets and {len(sizes)} lengths"
        )
    return local, remote, sizes


def _column(name: str, numbers: Any) -> Column:
    array = np.asarray(numbers)
    if array.ndim != 1:
        raise InvalidArgumentError(
            f"{name} must be a flat list or array, not of shape {array.shape}"
        )
    if array.dtype.kind not in "iu":
        # Python's integers become floats or objects when they are huge or of mixed kinds.
        try:
            array = np.array([max(-_LARGEST, min(operator.index(n), _LARGEST)) for n in numbers])
        except TypeError:
            raise TypeError(f"{name} must hold integers, not {array.dtype}") from None
    return np.ascontiguousarray(array, np.int64)

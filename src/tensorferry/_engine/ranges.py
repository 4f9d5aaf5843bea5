"""Ranges of addresses: finding the one that holds a block, and the blocks of a batch."""

import bisect
import contextlib
import operator
from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorferry._buffers import Buffer, at_address, devices, view_of
from tensorferry._engine import blocks
from tensorferry._engine.blocks import Column, Offsets
from tensorferry._errors import FerryError, OutOfRangeError

Addresses: TypeAlias = Offsets | int

# No process has an address this high, and the sum of two numbers below it does not overflow.
ADDRESS_LIMIT = 1 << 62


_START = operator.attrgetter("start")


class Range(Protocol):
    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...


R = TypeVar("R", bound=Range)


class RangeTable(Generic[R]):
    """Ranges that may overlap. A table never changes, so any thread may use it."""

    def __init__(self, ranges: Iterable[R] = ()) -> None:
        # A range that lies inside another is never needed, so the rest rise at both ends.
        self.ranges: list[R] = []
        for each in sorted(ranges, key=lambda each: (each.start, -each.end)):
            if not self.ranges or each.end > self.ranges[-1].end:
                self.ranges.append(each)
        self._starts = np.array([each.start for each in self.ranges], np.int64)
        # The last entry is that of the index -1, and holds nothing.
        self._ends = np.array([*(each.end for each in self.ranges), -1], np.int64)

    def holding(self, start: int, end: int) -> R | None:
        index = bisect.bisect_right(self.ranges, start, key=_START) - 1
        return self.ranges[index] if index >= 0 and end <= self.ranges[index].end else None

    def find(self, starts: Column, lengths: Column) -> NDArray[np.intp]:
        """For each block, the index in ``ranges`` of one that holds all of it, or -1."""
        indices = self._starts.searchsorted(starts, "right") - 1
        indices[starts + lengths > self._ends[indices]] = -1
        return indices


class Blocks(NamedTuple):
    """A batch by address. No block is empty, and no two have a byte of destination in common."""

    local: Column
    remote: Column
    lengths: Column

    def rows(self, chosen: Any) -> "Blocks":
        return Blocks(self.local[chosen], self.remote[chosen], self.lengths[chosen])


def single_block(local: Any, remote: Any, lengths: Any) -> tuple[int, int, int] | None:
    """The numbers of a batch that is one valid block, for which NumPy would be most of the time."""
    if type(local) is type(remote) is type(lengths) and type(local) in (list, np.ndarray):
        if type(local) is np.ndarray and local.shape == remote.shape == lengths.shape == (1,):
            local, remote, lengths = local.item(), remote.item(), lengths.item()
        elif type(local) is list and len(local) == len(remote) == len(lengths) == 1:
            [local], [remote], [lengths] = local, remote, lengths
    is_valid = (
        type(local) is type(remote) is type(lengths) is int
        and min(local, remote, lengths) > 0
        and max(local, remote, lengths) < ADDRESS_LIMIT
    )
    return (local, remote, lengths) if is_valid else None


def checked_blocks(local: Addresses, remote: Addresses, lengths: Addresses, writes: bool) -> Blocks:
    """Where destinations overlap, the last block wins."""
    if block := single_block(local, remote, lengths):
        table = np.array(block, np.int64)
        return Blocks(table[:1], table[1:2], table[2:])
    here, there, sizes = blocks.columns(_listed(local), _listed(remote), lengths)
    # The copy is the batch's own, whatever the caller does to its arrays afterwards.
    table = np.stack([here, there, np.broadcast_to(sizes, here.shape)])
    if table.size:
        _require_addresses(int(table.min()), int(table.max()))
    batch = Blocks(*table)
    if not batch.lengths.all():
        batch = batch.rows(batch.lengths > 0)
    starts = batch.remote if writes else batch.local
    if len(starts) > 1:
        order = starts.argsort()
        if (np.diff(starts[order]) < batch.lengths[order[:-1]]).any():
            return _without_overlaps(batch, starts)
    return batch


def local_buffers(batch: Blocks) -> tuple[Buffer | list[Buffer], Column]:
    """Buffers that hold the local blocks, and each block's offset in them."""
    local, _, lengths = batch
    low = int(local.min())
    # One buffer around them all is the cheapest, and its gaps are never touched.
    span = at_address(low, int((local + lengths).max()) - low)
    if devices.is_real(span.device):
        with contextlib.suppress(FerryError):
            view_of(span)  # The driver confirms that it is one allocation.
            return span, local - low
    elif not devices.any_holds(local.view(np.uint64)):
        return span, local - low
    return list(map(at_address, local.tolist(), lengths.tolist())), lengths.cumsum() - lengths


def _listed(addresses: Any) -> Offsets:
    return addresses if hasattr(addresses, "__len__") else [operator.index(addresses)]


def _require_addresses(lowest: int, highest: int) -> None:
    if lowest < 0 or highest >= ADDRESS_LIMIT:
        raise OutOfRangeError("an address or a length of the batch lies outside the address space")


def _without_overlaps(batch: Blocks, starts: Column) -> Blocks:
    edges = np.unique([starts, starts + batch.lengths])
    firsts, lasts = edges.searchsorted(starts), edges.searchsorted(starts + batch.lengths)
    winners = np.full(len(edges) - 1, -1)
    for row, (first, last) in enumerate(zip(firsts.tolist(), lasts.tolist(), strict=True)):
        winners[first:last] = row
    used = winners >= 0
    rows = winners[used]
    skipped = edges[:-1][used] - starts[rows]
    return Blocks(batch.local[rows] + skipped, batch.remote[rows] + skipped, np.diff(edges)[used])

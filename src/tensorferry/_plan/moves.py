"""The copies that a plan consists of, and the ways to carry them out."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from tensorferry import _native
from tensorferry._buffers.spec import private_bytes
from tensorferry._engine.transfer import Transfer
from tensorferry._plan import tables
from tensorferry._plan.tables import Column, Runs, Shapes, Table
from tensorferry._plan.trees import hold

# How much a direct read keeps aside at once, for what it has to cast or rearrange.
_BOUNCE_BYTES = 32 << 20


class Ranges(Protocol):
    """Whatever ranges of bytes can be read from, such as a remote or a file."""

    def start_read_blocks(
        self, dst: Any, local_offsets: Column, offsets: Column, lengths: Column, /
    ) -> Transfer[Any]: ...


Read = tuple[int, Any, Runs]  # A rank, a buffer, and the runs of the rank to put there.
# Carries out reads at once, and returns when none of them touches its buffer any more.
Reader = Callable[[list[Read]], None]


def read_from(
    source: Callable[[int], Ranges],
    reads: list[Read],
    wait: Callable[[_native.Pending], object] = lambda _: None,
    **options: Any,
) -> None:
    """With its first argument given, this is a ``Reader``. ``wait`` can do other work meanwhile."""
    transfers = []
    try:
        for rank, dst, runs in reads:
            blocks = runs[:, 2], runs[:, 0], runs[:, 1]
            transfers.append(source(rank).start_read_blocks(dst, *blocks, **options))
        for transfer in transfers:
            wait(transfer._pending)
            transfer.wait()
    finally:
        for transfer in transfers:
            transfer.cancel()


@dataclass(frozen=True, eq=False)
class Moves:
    """Each row copies a box of a rank's bytes to a box of an array."""

    to: Table
    source: Table
    casts: Column
    sizes: list[int]  # How many bytes each rank has.
    overlapping: bool = False  # Whether some bytes of the arrays are written twice.

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.to[rows], self.source[rows], self.casts[rows], self.sizes)

    def copy(
        self,
        dst: _native.HeldArrays,
        src: _native.HeldArrays,
        source: Table | None = None,
        copied: list[bool] | None = None,
    ) -> None:
        """Copy from an array for each rank, or from the boxes ``source`` of some other arrays."""
        boxes = self.source if source is None else source
        _native.copy_boxes(dst, self.to, src, boxes, self.casts, [] if copied is None else copied)

    def read(self, dst: _native.HeldArrays, reader: Reader) -> None:
        """Read straight into the arrays where that can be done. A failure leaves them undefined."""
        direct, bounced = self._routes
        reader([(rank, _native.HeldBoxes(dst, to), runs) for rank, to, runs in direct])
        _bounce(bounced, dst, reader)

    def read_by_arrays(self, dst: _native.HeldArrays, reader: Reader) -> None:
        """Like ``read``, for a reader that takes only contiguous NumPy arrays."""
        moves = self._in_source_order()
        plain = (moves.casts == 0) & Shapes.of(moves.source).contiguous & (not self.overlapping)
        arrays = _native.arrays_for(dst, moves.to[plain])
        starts = moves.source[plain, :2].tolist()
        reader(
            [
                (rank, array, np.array([[start, array.nbytes, 0]]))
                for (rank, start), array in zip(starts, arrays, strict=True)
                if array is not None
            ]
        )
        _native.arrays_for(dst, moves.to[plain])  # It raises if torch has moved one meanwhile.
        plain[plain] = [array is not None for array in arrays]
        _bounce([(batch, Needs([batch])) for batch in moves[~plain].batches()], dst, reader)

    def as_one_buffer(self, dst: _native.HeldArrays) -> _native.HeldBoxes | None:
        """The boxes that take the only rank's bytes in order, if each byte goes to one place."""
        moves = self._in_source_order()
        sizes = tables.sizes_of(moves.source)
        plain = (
            not (self.overlapping or moves.casts.any()) and Shapes.of(moves.source).contiguous.all()
        )
        in_order = np.array_equal(moves.source[:, 1], tables.starts_of(sizes))
        if plain and in_order and [sizes.sum()] == self.sizes:
            return _native.HeldBoxes(dst, moves.to)
        return None

    def _in_source_order(self) -> Self:
        """A disk reads fastest in this order, and a message arrives in it."""
        return self[np.lexsort((self.source[:, 1], self.source[:, 0]))]

    @functools.cached_property
    def _routes(self) -> tuple[list[tuple[int, Table, Runs]], list[tuple["Moves", "Needs"]]]:
        moves = self._in_source_order()
        shapes = Shapes.of(moves.source)
        plain = (moves.casts == 0) & (shapes.contiguous | ~shapes.dense) & (not self.overlapping)
        direct = []
        for rank in np.unique(moves.source[plain, 0]).tolist():
            part = moves[plain & (moves.source[:, 0] == rank)]
            direct.append((rank, part.to, tables.runs_of(part.source)))
        return direct, [(batch, Needs([batch])) for batch in moves[~plain].batches()]

    def batches(
        self, limit: int = _BOUNCE_BYTES // 2, measure: Callable[[Table], Column] = tables.sizes_of
    ) -> Iterator["Moves"]:
        """Each takes less than twice the limit, by that measure of its source's boxes."""
        moves = self
        while (large := measure(moves.source) > limit).any():
            large &= moves.source[:, 3::2].prod(axis=1) > 1
            if not large.any():
                break
            moves = moves._halved(large)
        numbers = tables.starts_of(measure(moves.source)) // limit
        for number in np.unique(numbers):
            yield moves[numbers == number]

    def _halved(self, rows: Any) -> "Moves":
        """Cut these rows in two, along their outermost axis that can be cut."""
        halves = self[np.repeat(np.arange(len(rows)), 1 + rows)]
        first = tables.starts_of(1 + rows)[rows]
        column = 3 + 2 * (self.source[rows, 3::2] > 1).argmax(axis=1)
        count = halves.source[first, column] // 2
        for table in halves.to, halves.source:
            table[first, column] = count
            table[first + 1, column] -= count
            table[first + 1, 1] += count * table[first, column + 1]
        return halves


def _bounce(batches: list[tuple[Moves, "Needs"]], dst: _native.HeldArrays, reader: Reader) -> None:
    bounce = private_bytes(max((needs.nbytes for _, needs in batches), default=0))
    for moves, needs in batches:
        reader([(rank, bounce, runs) for rank, runs in needs.by_rank(needs.runs)])
        moves.copy(dst, hold([bounce]), needs.staged[moves])


class Needs:
    """The bytes that some moves read, each once, and their places in a staging buffer.

    The starts of ``runs`` count through all ranks' bytes, with a gap after each rank.
    """

    def __init__(self, batches: list[Moves]) -> None:
        self.sizes = np.array(batches[0].sizes, np.int64)
        self.bases = tables.starts_of(self.sizes + 1)
        boxes = tables.stacked([moves.source for moves in batches])
        boxes[:, 1] += self.bases[boxes[:, 0]]
        boxes[:, 0] = 0
        dense = Shapes.of(boxes).dense
        ranges, boxes[dense] = _stage_ranges(boxes[dense])
        runs, boxes[~dense] = _stage_packed(boxes[~dense], int(ranges[:, 1].sum()))
        self.runs: Runs = np.vstack([ranges, runs])
        self.nbytes = int(self.runs[:, 1].sum())
        ends = np.cumsum([len(moves.source) for moves in batches])
        # For each of the moves, its source as boxes of the staging buffer.
        self.staged = dict(zip(batches, np.split(boxes, ends[:-1]), strict=True))

    @functools.cached_property
    def digest(self) -> str:
        """Equal for two that stage the same bytes in the same places."""
        return tables.digest_of(self.runs)

    def ranks_of(self, runs: Runs) -> Column:
        return np.searchsorted(self.bases, runs[:, 0], "right") - 1

    def by_rank(self, runs: Runs) -> Iterator[tuple[int, Runs]]:
        """Some of the runs, with starts that count from the first byte of their rank."""
        ranks = self.ranks_of(runs)
        order = np.argsort(ranks, kind="stable")
        found, firsts = np.unique(ranks[order], return_index=True)
        for rank, rows in zip(found.tolist(), np.split(runs[order], firsts[1:]), strict=False):
            yield rank, rows - [self.bases[rank], 0, 0]


def _stage_ranges(boxes: Table) -> tuple[Runs, Table]:
    """Stage the union of the ranges that the boxes lie in."""
    shapes = Shapes.of(boxes)
    order = np.argsort(shapes.low, kind="stable")
    low, reached = shapes.low[order], np.maximum.accumulate(shapes.high[order])
    begins = low > np.concatenate([[-1], reached[:-1]])
    starts = low[begins]
    lengths = reached[np.roll(begins, -1)] - starts
    places = tables.starts_of(lengths)
    boxes[:, 1] += (places - starts)[np.searchsorted(starts, shapes.low, "right") - 1]
    return np.column_stack([starts, lengths, places]), boxes


def _stage_packed(boxes: Table, place: int) -> tuple[Runs, Table]:
    """Stage each distinct box in C order, from ``place`` on."""
    distinct, which = np.unique(boxes, axis=0, return_inverse=True)
    boxes[:, 1] = place + tables.starts_of(tables.sizes_of(distinct))[which.reshape(-1)]
    counts = boxes[:, 3::2]
    boxes[:, 4::2] = tables.sizes_of(boxes)[:, None] // counts.cumprod(axis=1)
    runs = tables.runs_of(distinct)
    runs[:, 2] += place
    return runs, boxes

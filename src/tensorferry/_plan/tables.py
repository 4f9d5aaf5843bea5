"""Arithmetic on tables of boxes, and on the runs of adjacent bytes that they consist of.

A table has a row for each box: the array or rank that it lies in, a byte offset, the size of an
element, and then a count and a byte stride for each axis. Runs are rows of a start, a length, and
the place that the run has in some other buffer.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Table: TypeAlias = NDArray[np.int64]
Column: TypeAlias = NDArray[np.int64]
Runs: TypeAlias = NDArray[np.int64]

# What it costs to ask for one more run, in bytes on the wire.
_RUN_COST = 16


def row(
    owner: int, offset: int, itemsize: int, counts: Sequence[int], strides: Sequence[int]
) -> list[int]:
    fields = [owner, offset, itemsize, *counts, *counts]
    fields[3::2], fields[4::2] = counts, strides
    return fields


def table_of(rows: list[list[int]]) -> Table:
    width = max(map(len, rows), default=3)
    padding = [1, 0] * width
    return np.array([each + padding[: width - len(each)] for each in rows], np.int64).reshape(
        -1, width
    )


def stacked(tables: list[Table]) -> Table:
    width = max(table.shape[1] for table in tables)
    padded = [
        np.hstack([table, np.tile(np.array([1, 0]), (len(table), (width - table.shape[1]) // 2))])
        for table in tables
    ]
    return np.vstack(padded)


def sizes_of(table: Table) -> Column:
    sizes: Column = table[:, 2] * table[:, 3::2].prod(axis=1)
    return sizes


def starts_of(lengths: Column) -> Column:
    """Where each begins if they lie end to end."""
    return np.cumsum(lengths) - lengths


class Shapes(NamedTuple):
    """Boxes as equal runs, with the axes that place those."""

    run: Column
    counts: Table
    strides: Table
    low: Column  # The lowest byte of each, and the one past its highest.
    high: Column

    @classmethod
    def of(cls, table: Table) -> "Shapes":
        run, counts, strides = table[:, 2].copy(), table[:, 3::2].copy(), table[:, 4::2]
        adjacent = np.ones(len(table), bool)
        for axis in reversed(range(counts.shape[1])):
            adjacent &= (strides[:, axis] == run) | (counts[:, axis] == 1)
            run[adjacent] *= counts[adjacent, axis]
            counts[adjacent, axis] = 1
        steps = (counts - 1) * strides
        low = table[:, 1] + np.minimum(steps, 0).sum(axis=1)
        return cls(run, counts, strides, low, table[:, 1] + np.maximum(steps, 0).sum(axis=1) + run)

    @property
    def contiguous(self) -> NDArray[np.bool_]:
        return np.asarray((self.counts == 1).all(axis=1))

    @property
    def reach(self) -> Column:
        return self.high - self.low

    @property
    def dense(self) -> NDArray[np.bool_]:
        """Whether all bytes from ``low`` to ``high`` cost no more to read than the runs do."""
        cost = self.counts.prod(axis=1, dtype=float) * (self.run + _RUN_COST)
        return np.asarray(cost >= self.high - self.low)


def _repeated(counts: Column) -> tuple[Column, Column]:
    """Each index as often as its count says, and the number of each repetition."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - starts_of(counts)[index]


def runs_of(table: Table) -> Runs:
    """The runs of the boxes in C order, each with its place if they all lie end to end."""
    shapes = Shapes.of(table)
    box, start = np.arange(len(table)), table[:, 1]
    for axis in range(shapes.counts.shape[1]):
        index, number = _repeated(shapes.counts[box, axis])
        box = box[index]
        start = start[index] + number * shapes.strides[box, axis]
    return np.column_stack([start, shapes.run[box], starts_of(shapes.run[box])])


def digest_of(runs: Runs) -> str:
    return hashlib.sha256(runs.tobytes()).hexdigest()[:32]


def cut(runs: Runs, points: Column) -> Runs:
    """Split the runs at the sorted points."""
    starts, ends = runs[:, 0], runs[:, 0] + runs[:, 1]
    first = np.searchsorted(points, starts, "right")
    index, number = _repeated(np.searchsorted(points, ends, "left") - first + 1)
    fenced = np.concatenate([[-1], points, [np.iinfo(np.int64).max]])
    low = np.maximum(starts[index], fenced[first[index] + number])
    high = np.minimum(ends[index], fenced[first[index] + number + 1])
    return np.column_stack([low, high - low, runs[index, 2] + low - starts[index]])


def overlay(wanted: Runs, offered: Runs) -> tuple[Runs, Column, Runs]:
    """Return the wanted runs that are on offer, their places in the offer, and the other runs."""
    offered = offered[np.argsort(offered[:, 0], kind="stable")]
    ends = offered[:, 0] + offered[:, 1]
    # Where two offers overlap, the earlier one counts.
    starts = np.maximum(offered[:, 0], np.concatenate([[0], np.maximum.accumulate(ends)[:-1]]))
    kept = starts < ends
    if not kept.any():
        return wanted[:0], wanted[:0, 0], wanted
    shifts, starts, ends = (offered[:, 2] - offered[:, 0])[kept], starts[kept], ends[kept]
    pieces = cut(wanted, np.union1d(starts, ends))
    index = np.searchsorted(starts, pieces[:, 0], "right") - 1
    inside = (index >= 0) & (pieces[:, 0] < ends[index])
    return pieces[inside], pieces[inside, 0] + shifts[index[inside]], pieces[~inside]

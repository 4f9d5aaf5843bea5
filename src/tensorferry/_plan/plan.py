"""Intersecting the boxes that are wanted with the shards that exist."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorferry import _native
from tensorferry._buffers.device_array import dense_strides
from tensorferry._errors import InvalidArgumentError
from tensorferry._plan import tables
from tensorferry._plan.manifest import Leaf, Manifest, Shard
from tensorferry._plan.moves import Moves, Needs
from tensorferry._plan.paths import Path, dotted
from tensorferry._plan.slices import Index
from tensorferry._plan.trees import hold

# Carries out moves into the arrays, and adds an entry to the list once it has.
Carry = Callable[[Moves, _native.HeldArrays, list[bool]], None]


class Target(NamedTuple):
    """An array to fill with a box of a leaf."""

    path: Path
    leaf: Leaf
    position: int
    start: Index
    shape: Index
    strides: Index
    itemsize: int
    cast: int = 0

    def alone(self, position: int) -> "Target":
        """The same box, in a contiguous array of its own."""
        return self._replace(position=position, strides=dense_strides(self.shape, self.itemsize))


class Comparison(NamedTuple):
    """Two boxes of the source that must hold the same values, and the error if they do not."""

    moves: Moves
    nbytes: int
    complaint: str


@dataclass(frozen=True, eq=False)
class Plan:
    moves: Moves
    comparisons: tuple[Comparison, ...] = ()

    @functools.cached_property
    def needs(self) -> Needs:
        return Needs(self._batches)

    @functools.cached_property
    def bytes_by_rank(self) -> dict[int, int]:
        """How much the moves read from each rank that they read from."""
        boxes = tables.stacked([moves.source for moves in self._batches])
        totals = np.bincount(boxes[:, 0], tables.sizes_of(boxes))
        return {rank: int(totals[rank]) for rank in np.unique(boxes[:, 0]).tolist()}

    @property
    def _batches(self) -> list[Moves]:
        return [self.moves, *(each.moves for each in self.comparisons)]

    def run(self, dst: _native.HeldArrays, carry: Carry, copied: list[bool]) -> None:
        for moves, nbytes, complaint in self.comparisons:
            pair = [np.empty(nbytes, np.uint8) for _ in range(2)]
            carry(moves, hold(pair, writable=True), [])
            if not np.array_equal(pair[0], pair[1]):
                raise InvalidArgumentError(complaint)
        carry(self.moves, dst, copied)


class _Overlap(NamedTuple):
    shard: int
    rank: int
    counts: Index
    in_target: Index
    in_shard: Index
    shard_steps: Index  # In elements.


def moves_for(
    manifest: Manifest, targets: Iterable[Target], source: str, overlapping: bool = False
) -> Moves:
    to, sources, casts = [], [], []
    known: dict[object, list[_Overlap]] = {}
    for target in targets:
        leaf = target.leaf
        part, itemsize = manifest.parts[leaf.part], leaf.spec.itemsize
        if itemsize == 0 or 0 in target.shape:
            continue
        if leaf.strides is None:
            key = part.shards, target.start, target.shape
            overlaps = known.get(key) or known.setdefault(
                key, _overlaps(target, part.shards, source)
            )
        else:
            origin = (0,) * len(target.shape)
            overlaps = [_Overlap(0, part.shards[0].rank, target.shape, origin, target.start, ())]
        for shard, rank, counts, in_target, in_shard, steps in overlaps:
            strides = [step * itemsize for step in steps] if leaf.strides is None else leaf.strides
            offset = part.offsets[shard] + leaf.offset + _dot(in_shard, strides)
            sources.append(tables.row(rank, offset, itemsize, counts, strides))
            offset = _dot(in_target, target.strides)
            to.append(tables.row(target.position, offset, target.itemsize, counts, target.strides))
            casts.append(target.cast)
    codes = np.array(casts, np.int64)
    return Moves(tables.table_of(to), tables.table_of(sources), codes, manifest.sizes, overlapping)


def _dot(index: Iterable[int], strides: Iterable[int]) -> int:
    return sum(map(operator.mul, index, strides))


def _overlaps(target: Target, shards: tuple[Shard, ...], source: str) -> list[_Overlap]:
    overlaps = []
    end = tuple(map(operator.add, target.start, target.shape))
    for number, shard in enumerate(shards):
        low = tuple(map(max, target.start, shard.start))
        high = map(min, end, map(operator.add, shard.start, shard.shape))
        counts = tuple(map(operator.sub, high, low))
        if all(count > 0 for count in counts):
            within = (tuple(map(operator.sub, low, start)) for start in (target.start, shard.start))
            in_target, in_shard = within
            steps = dense_strides(shard.shape, 1)
            overlaps.append(_Overlap(number, shard.rank, counts, in_target, in_shard, steps))
    if missing := math.prod(target.shape) - sum(math.prod(each.counts) for each in overlaps):
        raise InvalidArgumentError(
            f"no shard of {source} covers {missing} elements of {dotted(target.path)!r}, in the "
            f"box of {list(target.shape)} at {list(target.start)}: was it shared without group=?"
        )
    return overlaps

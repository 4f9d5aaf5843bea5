"""Ranges of addresses, and finding the one that holds a block."""

from collections.abc import Iterable
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorferry._engine.blocks import Column

# No process has an address this high, and the sum of two numbers below it does not overflow.
ADDRESS_LIMIT = 1 << 62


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

    def find(self, starts: Column, lengths: Column) -> NDArray[np.intp]:
        """For each block, the index in ``ranges`` of one that holds all of it, or -1."""
        indices = self._starts.searchsorted(starts, "right") - 1
        indices[starts + lengths > self._ends[indices]] = -1
        return indices

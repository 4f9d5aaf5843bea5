"""One rank's bytes of each version: snapshots, or the live tensors."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from tensorferry import _native
from tensorferry._buffers import Spec, on_stream, view_of
from tensorferry._buffers.arrays import new_array
from tensorferry._buffers.device_array import dense_strides
from tensorferry._engine import description
from tensorferry._engine.closing import Closing
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.region import Region
from tensorferry._plan import casts, tables
from tensorferry._plan.describing import Description
from tensorferry._plan.moves import Moves
from tensorferry._plan.trees import Layout, Reading, hold

# Memory that can be leased takes a file descriptor, which a small share should not cost.
_LEASABLE_BYTES = 1 << 20


class Store(Closing):
    leasable = False

    def __init__(self, engine: CoreEngine) -> None:
        self._engine = engine
        self._regions: dict[int, Region] = {}

    @abstractmethod
    def arrange(self, layout: Layout, described: Description, parts: list[int]) -> None:
        """From now on, a version consists of these parts of a tree with that layout."""

    @abstractmethod
    def add(self, number: int, reading: Reading, stream: object) -> Region: ...

    def keep_only(self, numbers: Collection[int]) -> None:
        for number in set(self._regions).difference(numbers):
            if region := self._regions.pop(number, None):
                region.close()
                self._dropped(number, region)

    def close(self) -> None:
        self.keep_only(())

    def _register(self, number: int, buffers: object) -> Region:
        self._regions[number] = region = self._engine._register(
            buffers, False, description.encode()
        )
        return region

    def _dropped(self, number: int, region: Region) -> None:
        pass


class LiveTensors(Store):
    def arrange(self, layout: Layout, described: Description, parts: list[int]) -> None:
        self._positions = [described.arrays[part] for part in parts]

    def add(self, number: int, reading: Reading, stream: object) -> Region:
        views = [view_of(reading.skeleton.arrays[position]) for position in self._positions]
        return self._register(number, on_stream(views, stream))


class _Memory(NamedTuple):
    array: Any
    page_lock: _native.PageLock | None


class Snapshots(Store):
    """The memory of a dropped version takes the next one, unless a reader has leased it."""

    def __init__(self, engine: CoreEngine, device: str) -> None:
        super().__init__(engine)
        self._device = device
        self._memory: dict[int, _Memory] = {}
        self._spare: _Memory | None = None

    def arrange(self, layout: Layout, described: Description, parts: list[int]) -> None:
        to, source, codes, offset = [], [], [], 0
        for part in parts:
            position = described.arrays[part]
            view, spec = layout.views[position], described.manifest.parts[part].spec
            if view.spec.nbytes == 0:
                continue
            strides = dense_strides(view.shape, spec.itemsize)
            to.append(tables.row(0, offset, spec.itemsize, view.shape, strides))
            source.append(tables.row(position, 0, view.itemsize, view.shape, view.strides))
            codes.append(casts.code_for(view.spec, spec))
            offset += view.spec.nbytes // view.itemsize * spec.itemsize
        self._moves = Moves(
            tables.table_of(to), tables.table_of(source), np.array(codes, np.int64), []
        )
        self._nbytes = offset
        self.leasable = self._device == "cpu" and offset >= _LEASABLE_BYTES
        placements = (layout.views[described.arrays[part]].placement for part in parts)
        self._source_device = next((each[:2] for each in placements if each is not None), None)

    def add(self, number: int, reading: Reading, stream: object) -> Region:
        memory, self._spare = self._spare, None
        if memory is None or memory.array.nbytes != self._nbytes:
            memory = None  # The old memory goes before the new comes.
            memory = self._allocate()
        self._moves.copy(hold([memory.array], writable=True), reading.held)
        self._memory[number] = memory
        return self._register(number, memory.array)

    def _allocate(self) -> _Memory:
        allocate = _native.allocate_segment if self.leasable else _native.allocate_shared
        array = new_array(Spec((self._nbytes,), "uint8", 1, device=self._device), allocate)
        # A device copies straight into pinned memory. A small snapshot has no pages of its own.
        if self.leasable and self._source_device is not None:
            return _Memory(array, _native.PageLock(self._source_device, array))
        return _Memory(array, None)

    def close(self) -> None:
        super().close()
        self._memory, self._spare = {}, None

    def _dropped(self, number: int, region: Region) -> None:
        memory = self._memory.pop(number, None)
        if not self._engine._native.inherited and not region._native.leased:
            self._spare = memory

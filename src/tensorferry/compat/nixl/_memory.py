"""An agent's own registrations, which it serves to its peers or reads and writes as files."""

import collections
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import tensorferry as ferry
from tensorferry._buffers import at_address
from tensorferry._engine.ranges import checked_blocks, local_buffers
from tensorferry.compat.nixl._descriptors import nixl_mem_t
from tensorferry.compat.nixl._errors import nixlNotFoundError
from tensorferry.compat.nixl._registry import Coverage, Entry, Key
from tensorferry.compat.nixl._requests import Rows


class Registrations:
    """The same range may be registered again, and lasts until it is deregistered as often."""

    def __init__(self) -> None:
        self._counts: collections.Counter[Key] = collections.Counter()
        self._regions: dict[Key, tuple[ferry.Region, int]] = {}
        self._files: dict[int, ferry.File] = {}
        self._file_uses: collections.Counter[int] = collections.Counter()
        self._serials = itertools.count(1)
        self._coverage: Coverage | None = None

    @property
    def coverage(self) -> Coverage:
        """It is another object after each change."""
        self._coverage = self._coverage or Coverage(self._counts)
        return self._coverage

    def add(self, keys: Sequence[Key], engine: ferry.Engine | None) -> None:
        """With an engine, peers can reach the memory. A failure undoes the batch."""
        self._coverage = None
        with contextlib.ExitStack() as undo:
            for key in keys:
                if key.kind is nixl_mem_t.FILE_SEG:
                    # The number may be another file's by now, so it is opened again.
                    self._files[key.device] = ferry.File(key.device, f"descriptor {key.device}")
                    self._file_uses[key.device] += 1
                elif engine and key not in self._regions:
                    region = engine.register(at_address(key.start, key.nbytes), writable=True)
                    self._regions[key] = region, next(self._serials)
                self._counts[key] += 1
                undo.callback(self.remove, [key])
            undo.pop_all()

    def remove(self, keys: Sequence[Key]) -> None:
        self._require(collections.Counter(keys) - self._counts)
        self._coverage = None
        for key in keys:
            self._counts[key] -= 1
            if key.kind is nixl_mem_t.FILE_SEG:
                self._file_uses[key.device] -= 1
                if not self._file_uses[key.device]:
                    del self._file_uses[key.device], self._files[key.device]
            if not self._counts[key]:
                del self._counts[key]
                if key in self._regions:
                    self._regions.pop(key)[0].close()

    def entries(self, keys: Sequence[Key] | None = None) -> tuple[dict[Key, Entry], int]:
        """What metadata lists of these registrations or of all, and its ``complete_to``."""
        self._require(set(keys or ()) - self._counts.keys())
        served = self._regions.keys() if keys is None else self._regions.keys() & keys
        entries = {
            key: Entry(self._regions[key][0].ticket, self._regions[key][1]) for key in served
        }
        return entries, next(self._serials) if keys is None else 0

    def start_on_files(self, writes: bool, memory: Rows, files: Rows) -> list[ferry.Transfer[Any]]:
        transfers: list[ferry.Transfer[Any]] = []
        with contextlib.ExitStack() as undo:
            for descriptor in np.unique(files[:, 2]).tolist():
                rows, file = files[:, 2] == descriptor, self._files[descriptor]
                blocks = checked_blocks(memory[rows, 0], files[rows, 0], files[rows, 1], writes)
                if len(blocks.lengths):
                    start = file.start_write_blocks if writes else file.start_read_blocks
                    transfers.append(start(*local_buffers(blocks), blocks.remote, blocks.lengths))
                    undo.callback(transfers[-1].cancel)
            undo.pop_all()
        return transfers

    @staticmethod
    def _require(missing: Any) -> None:
        for key in missing:
            raise nixlNotFoundError(f"{key.nbytes} bytes at {key.start:#x} are not registered")

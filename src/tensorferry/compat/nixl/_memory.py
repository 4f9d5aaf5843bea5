"""An agent's own registrations, which it serves to its peers or reads and writes as files."""

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

import tensorferry as ferry
from tensorferry._buffers import at_address
from tensorferry._native import AddressBatch
from tensorferry.compat.nixl._descriptors import nixl_mem_t
from tensorferry.compat.nixl._errors import nixlBackendError, nixlNotFoundError
from tensorferry.compat.nixl._registry import Coverage, Entry, Key
from tensorferry.compat.nixl._requests import Rows

_ACCESS = {b"ro": os.O_RDONLY, b"rw": os.O_RDWR}
# "direct" only asks for speed, and each request already takes the faster way by itself.
_OPTIONS = {b"create": os.O_CREAT, b"sync": os.O_SYNC, b"direct": 0, b"noatime": os.O_NOATIME}
_PATH_LABEL = re.compile(rb"(ro|rw)((?:,(?:%b))*):(.+)" % b"|".join(_OPTIONS), re.DOTALL)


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

    def add(
        self, keys: Sequence[Key], labels: Sequence[bytes], engine: ferry.Engine | None
    ) -> None:
        """With an engine, peers can reach the memory. A failure undoes the batch."""
        self._coverage = None
        with contextlib.ExitStack() as undo:
            for key, label in zip(keys, labels, strict=True):
                if key.kind is nixl_mem_t.FILE_SEG:
                    self._files[key.device] = self._open(key.device, label)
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

    def entries(self, keys: Sequence[Key] | None = None) -> tuple[dict[Key, Entry], int, list[int]]:
        """The fields of metadata for these registrations, or for all."""
        self._require(set(keys or ()) - self._counts.keys())
        served = self._regions.keys() if keys is None else self._regions.keys() & keys
        entries = {
            key: Entry(self._regions[key][0].ticket, self._regions[key][1]) for key in served
        }
        unlisted = [serial for key, (_, serial) in self._regions.items() if key not in served]
        return entries, next(self._serials), unlisted

    def start_on_files(self, writes: bool, memory: Rows, files: Rows) -> list[ferry.Transfer[Any]]:
        transfers: list[ferry.Transfer[Any]] = []
        with contextlib.ExitStack() as undo:
            for descriptor in np.unique(files[:, 2]).tolist():
                rows, file = files[:, 2] == descriptor, self._files[descriptor]
                batch = AddressBatch(writes, memory[rows, 0], files[rows, 0], files[rows, 1])
                if batch.nbytes:
                    (places, offsets), blocks = batch.local_buffers(), batch.blocks()
                    buffers = list(itertools.starmap(at_address, places))
                    start = file.start_write_blocks if writes else file.start_read_blocks
                    transfers.append(start(buffers, offsets, blocks[:, 1], blocks[:, 2]))
                    undo.callback(transfers[-1].cancel)
            undo.pop_all()
        return transfers

    def _open(self, device: int, label: bytes) -> ferry.File:
        """The file that a label such as "rw,create:PATH" names, or else that of a descriptor."""
        if (match := _PATH_LABEL.fullmatch(label)) is None:
            # The number may be another file's by now, so it is opened again.
            return ferry.File(device, f"descriptor {device}")
        if device in self._files:
            raise nixlBackendError(f"each path needs a device id of its own, and {device} is taken")
        flags, path = _ACCESS[match[1]], os.fsdecode(match[3])
        for option in match[2].split(b",")[1:]:
            flags |= _OPTIONS[option]
        try:
            descriptor = os.open(path, flags, 0o644)
        except (OSError, ValueError) as error:
            raise nixlBackendError(f"opening {path} failed: {error}") from None
        try:
            return ferry.File(descriptor, path)
        finally:
            os.close(descriptor)

    @staticmethod
    def _require(missing: Any) -> None:
        for key in missing:
            raise nixlNotFoundError(f"{key.nbytes} bytes at {key.start:#x} are not registered")

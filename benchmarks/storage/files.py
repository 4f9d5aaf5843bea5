"""Random and sequential I/O on a file that is not cached, beside fio."""

import contextlib
import ctypes
import json
import mmap
import os
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import tensorferry as ferry
from benchmarks.harness import pattern
from benchmarks.harness.tables import figure, markdown_table
from benchmarks.harness.timing import alternate
from benchmarks.storage import conditions
from benchmarks.storage.conditions import HUGE_PAGES
from benchmarks.storage.targets import Target
from tensorferry.compat import cufile

_BLOCK_BYTES = 16 << 10
# One block in this many is read, which is 4096 of 1 GiB.
_BLOCK_SPACING = 16
_DEPTH = 128

RANDOM, READ, WRITE = "random reads", "sequential read", "sequential write and sync"
_FILE, _FIO, _TUNED_FIO = "tensorferry", "fio", "fio, tuned"
_BATCHES, _UNALIGNED_BATCHES = "cuFile batches", "cuFile batches, unaligned"
_GOALS = {
    (RANDOM, _FILE): 1.0,
    (RANDOM, _BATCHES): 0.8,
    (RANDOM, _UNALIGNED_BATCHES): 0.8,
    (READ, _FILE): 0.9,
    (WRITE, _FILE): 0.9,
}

Sample = Callable[[], float]


class Bench:
    """Our side uses default settings and, unless told, a NumPy array, which is not aligned."""

    def __init__(self, engine: ferry.Engine, folder: Path, nbytes: int) -> None:
        self._engine = engine
        self._source, self._copy = str(folder / "source"), str(folder / "copy")
        self._nbytes = nbytes
        self._count = nbytes // _BLOCK_BYTES // _BLOCK_SPACING
        self._random = np.random.default_rng(0)
        self._array = np.empty(nbytes, np.uint8)
        pattern.fill(self._array)
        self._array.tofile(self._source)
        self.transports: dict[tuple[str, str], str] = {}

    def samples(self, with_fio: bool) -> dict[tuple[str, str], Sample]:
        ours = {
            (RANDOM, _FILE): self._read_blocks,
            (RANDOM, _BATCHES): lambda: self._read_batches(aligned=True),
            (RANDOM, _UNALIGNED_BATCHES): lambda: self._read_batches(aligned=False),
            (READ, _FILE): self._read,
            (WRITE, _FILE): self._write,
        }
        random = f"--bs={_BLOCK_BYTES} --iodepth={_DEPTH} --io_size={self._count * _BLOCK_BYTES}"
        batched = f"{random} --iodepth_batch_submit=32 --iodepth_batch_complete_max={_DEPTH}"
        usual, large = "--bs=1M --iodepth=16", "--bs=16M --iodepth=4"
        theirs: dict[tuple[str, str], Sample] = {
            (RANDOM, _FIO): lambda: self._fio("randread", random),
            (RANDOM, _TUNED_FIO): lambda: self._fio("randread", batched, HUGE_PAGES),
            (READ, _FIO): lambda: self._fio("read", usual),
            (READ, _TUNED_FIO): lambda: self._fio("read", large, HUGE_PAGES),
            (WRITE, _FIO): lambda: self._fio("write", f"{usual} --end_fsync=1"),
            (WRITE, _TUNED_FIO): lambda: self._fio("write", f"{large} --end_fsync=1", HUGE_PAGES),
        }
        return ours | theirs if with_fio else ours

    @contextlib.contextmanager
    def _blocks(
        self, aligned: bool = False
    ) -> Iterator[tuple[pattern.Bytes, pattern.Indices, pattern.Indices]]:
        """A cleared destination and new offsets. The bytes are verified afterwards."""
        start = -self._array.ctypes.data % mmap.PAGESIZE if aligned else 0
        dst = self._array[start : start + self._count * _BLOCK_BYTES]
        dst.fill(0)
        here = np.arange(self._count) * _BLOCK_BYTES
        pairs = self._nbytes // _BLOCK_BYTES // 2  # So that no two blocks are adjacent.
        there = self._random.choice(pairs, self._count, replace=False) * 2 * _BLOCK_BYTES
        conditions.evict(self._source)
        yield dst, here, there
        pattern.verify(dst, here, there, _BLOCK_BYTES)

    def _read_blocks(self) -> float:
        with self._blocks() as (dst, here, there), self._engine.open_file(self._source) as file:
            start = time.perf_counter()
            file.read_blocks(dst, here, there, _BLOCK_BYTES)
            return self._ended(start, file, RANDOM)

    def _read_batches(self, aligned: bool) -> float:
        """Each batch ends before the next starts, while fio keeps its queue full."""
        with (
            self._blocks(aligned) as (dst, here, there),
            _cufile_batch(self._source) as (handle, batch),
        ):
            params, events = cufile.IOParams(_DEPTH), cufile.IOEvents(_DEPTH)
            start = time.perf_counter()
            params.mode, params.opcode = cufile.BatchMode.BATCH, cufile.Opcode.READ
            params.fh = handle
            entries = params.u.batch
            entries.dev_ptr_base, entries.size_ = dst.ctypes.data, _BLOCK_BYTES
            for first in range(0, self._count, _DEPTH):
                count = min(_DEPTH, self._count - first)
                entries.dev_ptr_offset[:count] = here[first : first + count]
                entries.file_offset[:count] = there[first : first + count]
                cufile.batch_io_submit(batch, count, params.ptr, 0)
                room = ctypes.c_uint(count)
                cufile.batch_io_get_status(batch, count, ctypes.addressof(room), events.ptr, 0)
            return time.perf_counter() - start

    def _read(self) -> float:
        self._array.fill(0)
        conditions.evict(self._source)
        with self._engine.open_file(self._source) as file:
            start = time.perf_counter()
            file.read(self._array)
            seconds = self._ended(start, file, READ)
        self._verify_whole()
        return seconds

    def _write(self) -> float:
        pattern.fill(self._array)
        self._remove_copy()
        with self._engine.open_file(self._copy, "w") as file:
            start = time.perf_counter()
            file.write(self._array)
            file.sync()
            seconds = self._ended(start, file, WRITE)
            self._array.fill(0)
            file.read(self._array)
        self._verify_whole()
        return seconds

    def _fio(self, kind: str, options: str, tunables: str = "") -> float:
        self._remove_copy()
        path = self._copy if kind == "write" else self._source
        common = f"--name=job --ioengine=io_uring --direct=1 --size={self._nbytes} --rw={kind}"
        command = ["fio", *common.split(), *options.split(), "--randrepeat=0"]
        command += [f"--filename={path}", "--output-format=json"]
        report = json.loads(subprocess.check_output(command, env=conditions.tuned(tunables)))
        # Its own clock, which leaves out its start and its laying out of the file.
        return float(report["jobs"][0][kind.removeprefix("rand")]["runtime"]) / 1e3

    def _ended(self, start: float, file: ferry.File, workload: str) -> float:
        seconds = time.perf_counter() - start
        self.transports[workload, _FILE] = str(file.transport)
        return seconds

    def _remove_copy(self) -> None:
        Path(self._copy).unlink(missing_ok=True)
        conditions.evict(self._source)  # Its fsync also commits the removal.

    def _verify_whole(self) -> None:
        origin = np.zeros(1, np.int64)
        pattern.verify(self._array, origin, origin, self._nbytes)


@contextlib.contextmanager
def _cufile_batch(path: str) -> Iterator[tuple[int, int]]:
    descr = cufile.Descr()
    descr.type = cufile.FileHandleType.OPAQUE_FD
    descr.handle.fd = fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    cufile.driver_open()
    try:
        yield cufile.handle_register(descr.ptr), cufile.batch_io_set_up(_DEPTH)
    finally:
        cufile.driver_close()
        os.close(fd)


def run(
    folder: Path, nbytes: int, workloads: list[str], with_fio: bool, rounds: int
) -> tuple[str, list[Target]]:
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    with ferry.Engine() as engine:
        bench = Bench(engine, folder, nbytes)
        samples = bench.samples(with_fio)
        for workload in workloads:
            for key in alternate([key for key in samples if key[0] == workload], rounds):
                seconds[key].append(samples[key]())
    medians = {key: statistics.median(each) for key, each in seconds.items()}
    rows = [
        [*key, bench.transports.get(key, ""), figure(1e3 * median), _spread(seconds[key])]
        for key, median in medians.items()
    ]
    targets = [
        Target(f"{key[0]}: {key[1]} / {fio}", medians[key[0], fio] / medians[key], goal)
        for fio in (_FIO, _TUNED_FIO)
        for key, goal in _GOALS.items()
        if with_fio and key in medians
    ]
    return markdown_table(["workload", "", "path", "median (ms)", "range (ms)"], rows), targets


def _spread(seconds: list[float]) -> str:
    return f"{figure(1e3 * min(seconds))} to {figure(1e3 * max(seconds))}"

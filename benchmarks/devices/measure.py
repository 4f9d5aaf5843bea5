"""Times transfers of GPU memory and their legs, and checks the bytes."""

import contextlib
import ctypes
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tensorferry as ferry
from benchmarks.devices.plain_cuda import PlainCuda
from benchmarks.harness import pattern, timing
from tensorferry._buffers import copy
from tensorferry.cli._child import in_child


def filled(nbytes: int) -> pattern.Bytes:
    values = np.empty(nbytes, np.uint8)
    pattern.fill(values)
    return values


@contextlib.contextmanager
def own(nbytes: int) -> Iterator[list[ferry.Ticket]]:
    with ferry.Engine() as engine:
        on_host, on_device = filled(nbytes), engine.empty(nbytes, "u1", device="cuda:0")
        copy(on_device, on_host)
        yield [engine.register(array, writable=True).ticket for array in (on_device, on_host)]


def measure(nbytes: int, rounds: int, seconds: float, folder: Path) -> dict[str, float]:
    """GB/s of every contestant and leg."""
    cuda, values = PlainCuda(), filled(nbytes)
    with (
        ferry.Engine() as local,
        ferry.Engine(transports=["tcp"]) as distant,
        local.open_file(folder / "data", "w") as file,
        in_child(own, nbytes) as (device_ticket, host_ticket),
    ):
        src, dst = (local.empty(nbytes, "u1", device="cuda:0") for _ in range(2))
        copy(src, values)
        file.write(values)
        file.sync()
        near, far = local.open(device_ticket), distant.open(device_ticket)
        far_host, on_host, pinned = distant.open(host_ticket), values.copy(), cuda.pinned(nbytes)
        if near.transport != "mapped":
            sys.exit(f"device memory cannot be shared here: {near.passed_over['mapped']}")

        def write_file(source: Any) -> None:
            file.write(source)
            file.sync()

        reads: dict[str, Callable[[], object]] = {
            "read between processes": lambda: near.read(dst),
            "read over tcp": lambda: far.read(dst),
            "read from a file": lambda: file.read(dst),
        }
        plain = cuda.copier("DtoD", dst.address, src.address, nbytes)
        pinned_array = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(pinned))
        others: dict[str, Callable[[], object]] = {
            "read into pinned memory": lambda: near.read(pinned_array),
            "read into pageable memory": lambda: near.read(on_host),
            "copy on the host": lambda: copy(on_host, values),
            "two plain copies on the device": lambda: (plain(), plain()),
            "write between processes": lambda: near.write(src),
            "write to a file": lambda: write_file(src),
            "plain device to device": plain,
            "plain host to device": cuda.copier("HtoD", dst.address, pinned, nbytes),
            "plain device to host": cuda.copier("DtoH", pinned, src.address, nbytes),
            "host read over tcp": lambda: far_host.read(on_host),
            "host read from a file": lambda: file.read(on_host),
            "host write to a file": lambda: write_file(values),
        }
        samples = defaultdict(list)
        for name, operation in timing.alternate([*reads.items(), *others.items()], rounds):
            burst = timing.repeating(operation)
            samples[name].append(timing.median_seconds(burst, timing.warm_up(burst), seconds))
        # These also show what the writes left.
        for name, read in reads.items():
            copy(dst, np.zeros(nbytes, np.uint8))
            read()
            if not np.array_equal(dst.to_numpy(), values):
                raise pattern.WrongBytesError(name)
        for array in (pinned_array, on_host):
            array[:] = 0
            if not np.array_equal(near.read(array), values):
                raise pattern.WrongBytesError("read into host memory")
    return {name: nbytes / statistics.median(times) / 1e9 for name, times in samples.items()}

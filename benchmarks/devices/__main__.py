"""Times reads and writes of GPU memory against their slower leg, and checks the bytes."""

import argparse
import contextlib
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tensorferry as ferry
from benchmarks.devices.plain_cuda import PlainCuda
from benchmarks.harness import machine, pattern, timing
from benchmarks.harness.tables import figure, markdown_table
from tensorferry._buffers import copy
from tensorferry.cli._child import in_child

# What is measured, the legs that it cannot beat, and the share of the slowest that it should reach.
TARGETS = {
    "read between processes": (["plain device to device"], 0.9),
    "write between processes": (["plain device to device"], 0.9),
    "read over tcp": (["plain host to device", "plain device to host", "host read over tcp"], 0.8),
    "read from a file": (["plain host to device", "host read from a file"], 0.8),
    "write to a file": (["plain device to host", "host write to a file"], 0.8),
}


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
        others: dict[str, Callable[[], object]] = {
            "write between processes": lambda: near.write(src),
            "write to a file": lambda: write_file(src),
            "plain device to device": cuda.copier("DtoD", dst.address, src.address, nbytes),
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
    return {name: nbytes / statistics.median(times) / 1e9 for name, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.devices", description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="the size of each transfer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each sample")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    arguments = parser.parse_args()
    try:
        ferry.Engine().empty(0, device="cuda:0")
    except ferry.UnavailableError as error:
        print(f"Skipped, since it needs an NVIDIA GPU: {error}")
        return
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        speeds = measure(arguments.mib << 20, arguments.rounds, arguments.seconds, Path(folder))
    rows = []
    for name, (legs, target) in TARGETS.items():
        leg = min(legs, key=speeds.__getitem__)
        ratio = speeds[name] / speeds[leg]
        verdict = f"{target}, {'met' if ratio >= target else 'missed'}"
        rows.append([name, figure(speeds[name]), leg, figure(speeds[leg]), figure(ratio), verdict])
    print(f"{arguments.mib} MiB on {machine.describe()}\n")
    print(markdown_table(["", "GB/s", "slower leg", "GB/s", "ratio", "target"], rows))


if __name__ == "__main__":
    main()

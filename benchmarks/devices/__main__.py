"""Compares reads and writes of GPU memory with torch's own copies, and with their slower leg."""

import argparse
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import tensorferry as ferry
from benchmarks.devices.measure import measure
from benchmarks.harness import machine
from benchmarks.harness.tables import figure, markdown_table

# What is measured, the legs that it cannot beat, and the share of the slowest that it should reach.
TARGETS = {
    "read between processes": (["plain device to device"], 0.9),
    # A write passes through a buffer on the owner's device.
    "write between processes": (["two plain copies on the device"], 0.8),
    "read into pinned memory": (["plain device to host"], 0.8),
    "read into pageable memory": (["plain device to host", "copy on the host"], 0.8),
    "read over tcp": (["plain host to device", "plain device to host", "host read over tcp"], 0.8),
    "read from a file": (["plain host to device", "host read from a file"], 0.8),
    "write to a file": (["plain device to host", "host write to a file"], 0.8),
}
# The share of torch's speed that a read from another process should reach.
TARGETS_BESIDE_TORCH = {
    "contiguous": 0.9,
    "scattered 32 KiB blocks": 0.8,
    "half the columns": 0.8,
    "one of 8 KV heads": 0.8,
}


def judged(ours: float, theirs: float, target: float) -> list[str]:
    verdict = "met" if ours / theirs >= target else "missed"
    return [figure(theirs), figure(ours / theirs), f"{target}, {verdict}"]


def table_beside_torch(nbytes: int, rounds: int, seconds: float, device: str = "cuda:0") -> str:
    if find_spec("torch") is None or not (
        device == "cpu" or import_module("torch").cuda.is_available()
    ):
        return "The comparison with torch is skipped, since it needs a torch that has CUDA."
    from benchmarks.devices import beside_torch

    rows = [
        [name, figure(ours), *judged(ours, theirs, TARGETS_BESIDE_TORCH[name])]
        for name, (ours, theirs) in beside_torch.measure(nbytes, rounds, seconds, device).items()
    ]
    return markdown_table(["read between processes", "GB/s", "torch", "ratio", "target"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.devices", description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="the size of each transfer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each sample")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    arguments = parser.parse_args()
    try:
        ferry.Engine().empty(0, device="cuda:0")
    except ferry.UnavailableError as error:
        print(f"Skipped, since it needs an NVIDIA GPU: {error}")
        return
    print(f"{arguments.mib} MiB on {machine.describe()}\n")
    print(table_beside_torch(arguments.mib << 20, arguments.rounds, arguments.seconds), end="\n\n")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        speeds = measure(arguments.mib << 20, arguments.rounds, arguments.seconds, Path(folder))
    rows = []
    for name, (legs, target) in TARGETS.items():
        leg = min(legs, key=speeds.__getitem__)
        rows.append([name, figure(speeds[name]), leg, *judged(speeds[name], speeds[leg], target)])
    print(markdown_table(["", "GB/s", "slower leg", "GB/s", "ratio", "target"], rows))


if __name__ == "__main__":
    main()

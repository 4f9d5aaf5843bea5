"""Compares reads and writes of GPU memory with their slower leg."""

import argparse
import tempfile
from pathlib import Path

import tensorferry as ferry
from benchmarks.devices.measure import measure
from benchmarks.harness import machine
from benchmarks.harness.tables import figure, markdown_table

# What is measured, the legs that it cannot beat, and the share of the slowest that it should reach.
TARGETS = {
    "read between processes": (["plain device to device"], 0.9),
    "write between processes": (["plain device to device"], 0.9),
    "read over tcp": (["plain host to device", "plain device to host", "host read over tcp"], 0.8),
    "read from a file": (["plain host to device", "host read from a file"], 0.8),
    "write to a file": (["plain device to host", "host write to a file"], 0.8),
}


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

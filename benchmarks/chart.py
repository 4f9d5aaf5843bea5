"""Prints the README's chart as SVG, from the files that the benchmarks write with --json.

A bar is left out unless its file is given and has both tensorferry and a rival for that job.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.engine.contestants import FERRY_EMPTY, FERRY_TCP
from benchmarks.engine.workloads import BATCH, LARGE, SMALL

_ROW, _TOP, _LEFT, _BARS, _WIDTH = 26, 40, 230, 380, 760

_ENGINE_JOBS = {
    "64 B read, same host": (FERRY_EMPTY, SMALL),
    "256 MiB read, same host": (FERRY_EMPTY, LARGE),
    "4096 KV blocks, same host": (FERRY_EMPTY, BATCH),
    "256 MiB read, tcp": (FERRY_TCP, LARGE),
    "4096 KV blocks, tcp": (FERRY_TCP, BATCH),
}


class Bar(NamedTuple):
    job: str
    rival: str
    ratio: float


def _engine_bars(run: dict[str, Any]) -> Iterator[Bar]:
    # A rival that failed might have been the best, so the ratios could flatter us.
    if failed := [name for name, result in run["contestants"].items() if result["failure"]]:
        raise ValueError(f"the run did not measure {', '.join(failed)}")
    checks = {(check["contestant"], check["measure"]): check for check in run["checks"]}
    for job, (ours, workload) in _ENGINE_JOBS.items():
        if check := checks.get((ours.title, workload.title)):
            yield Bar(job, _library(check["against"]), check["value"])


def _messaging_bars(run: dict[str, Any]) -> Iterator[Bar]:
    seconds = {name: row["64B"] for name, row in run["median_seconds"].items() if "64B" in row}
    theirs = [time for name, time in seconds.items() if name.startswith("ucxx-local")]
    if theirs and "ferry-local" in seconds:
        yield Bar("64 B message, same host", "ucxx", min(theirs) / seconds["ferry-local"])


def _ray_bars(run: dict[str, Any]) -> Iterator[Bar]:
    # The zero-copy store does another job, since its tensors are not safe to change.
    duels = [
        duel
        for duel in run["duels"]
        if duel["workload"] == "state-dict" and not duel["rival"]["zero_copy"]
    ]
    if duels:
        ratio, rival = min(
            (duel["rival_seconds"] / duel["our_seconds"], duel["rival"]["title"]) for duel in duels
        )
        yield Bar("State dict between Ray actors", rival.removesuffix(" transport"), ratio)


def _storage_bars(run: dict[str, Any]) -> Iterator[Bar]:
    for check in run["checks"]:
        measure, _, rival = check["measure"].partition(" / ")
        if measure == "load, cached: speed":
            yield Bar(f"Loading {run['checkpoint']}, file cached", _library(rival), check["value"])


_READERS = {
    "engine": _engine_bars,
    "messaging": _messaging_bars,
    "ray": _ray_bars,
    "storage": _storage_bars,
}


def _library(title: str) -> str:
    """A contestant's title without its settings."""
    return title.partition(",")[0]


def svg(bars: Sequence[Bar]) -> str:
    height = _TOP + _ROW * len(bars) + 28
    scale = _BARS / math.ceil(max(bar.ratio for bar in bars))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="24" font-weight="bold">Times as fast as the rival named</text>',
    ]
    for row, (job, rival, ratio) in enumerate(bars):
        top, length = _TOP + row * _ROW, ratio * scale
        label = f"{_two_digits(ratio)}&#215; {escape(rival)}"
        lines += [
            f'<text x="{_LEFT - 8}" y="{top + 14}" text-anchor="end">{escape(job)}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{length:.0f}" height="19" fill="#2f6fb3"/>',
            f'<text x="{_LEFT + length + 6:.0f}" y="{top + 14}">{label}</text>',
        ]
    level = f"{_LEFT + scale:.0f}"
    lines += [
        f'<path d="M{level} {_TOP - 4}V{height - 26}" stroke="#1f2328" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{height - 10}" text-anchor="middle">the rival</text>',
        "</svg>",
    ]
    return "\n".join(lines)


def _two_digits(ratio: float) -> str:
    return f"{ratio:.0f}" if ratio >= 9.95 else f"{ratio:#.2g}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    for name in _READERS:
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=f"of the {name} benchmark")
    options = parser.parse_args(arguments)
    bars: list[Bar] = []
    for name, read in _READERS.items():
        if path := getattr(options, name):
            try:
                bars += read(json.loads(path.read_text()))
            except (OSError, ValueError) as error:
                parser.error(f"{path}: {error}")
            except (KeyError, TypeError):
                parser.error(f"{path} is not the output of the {name} benchmark")
    if not bars:
        parser.error("nothing to draw: give the output of a benchmark that ran beside a rival")
    print(svg(bars))
    return 0


if __name__ == "__main__":
    sys.exit(main())

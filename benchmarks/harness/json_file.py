"""A run's figures in a file, for the chart and other programs to read."""

import argparse
import json
from pathlib import Path

from benchmarks.harness import machine


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def write(path: Path | None, **figures: object) -> None:
    if path:
        path.write_text(json.dumps({"machine": machine.describe(), **figures}, indent=2) + "\n")

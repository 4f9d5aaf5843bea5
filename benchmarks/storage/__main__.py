"""Times checkpoint loading and file I/O with tensorferry and its peers in one run.

The exit status is 1 if a contestant is missing, fails or delivers wrong bytes. A missed target
does not change it.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import json_file, machine
from benchmarks.harness.workers import WorkerError
from benchmarks.storage import checkpoints, files, targets

_FILE_WORKLOADS = {"random": files.RANDOM, "read": files.READ, "write": files.WRITE}
_WORKLOADS = ["load", "load-tuned", *_FILE_WORKLOADS]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.rounds < 1 or options.mebibytes < 1:
        parser.error("--rounds and --mebibytes must be at least 1")
    on_files = [title for name, title in _FILE_WORKLOADS.items() if name in options.workloads]
    if on_files and not options.alone and not shutil.which("fio"):
        print("fio is not installed: install it, or pass --alone.", file=sys.stderr)
        return 1

    print(f"{machine.describe()}. Medians of {options.rounds} alternating rounds, bytes verified.")
    checks: list[targets.Target] = []
    if {"load", "load-tuned"}.intersection(options.workloads):
        peers = [
            *(checkpoints.PEERS if "load" in options.workloads else ()),
            *(checkpoints.TUNED_PEERS if "load-tuned" in options.workloads else ()),
        ]
        path = os.path.abspath(options.checkpoint or _gpt2())
        try:
            contestants = [checkpoints.OURS, *(() if options.alone else peers)]
            table, checks = checkpoints.run(path, contestants, options.rounds)
        except WorkerError as error:
            print(error, file=sys.stderr)
            return 1
        print(f"\n## Loading {os.path.getsize(path) / 1e6:.0f} MB\n\n{table}")
    if on_files:
        with tempfile.TemporaryDirectory(dir=options.directory) as folder:
            nbytes = options.mebibytes << 20
            table, more = files.run(
                Path(folder), nbytes, on_files, not options.alone, options.rounds
            )
        checks += more
        print(f"\n## A file of {options.mebibytes} MiB\n\n{table}")
    print(f"\n## Targets\n\n{targets.as_table(checks)}")
    json_file.write(
        options.json,
        rounds=options.rounds,
        checkpoint=Path(options.checkpoint).name if options.checkpoint else "GPT-2",
        checks=[{**asdict(check), "met": check.met} for check in checks],
    )
    return 0


def _gpt2() -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download("openai-community/gpt2", "model.safetensors"))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.storage", description=__doc__)
    parser.add_argument(
        "-w",
        "--workloads",
        nargs="+",
        metavar="NAME",
        choices=_WORKLOADS,
        default=_WORKLOADS,
        help=f"some of: {', '.join(_WORKLOADS)}",
    )
    parser.add_argument("-r", "--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--checkpoint", metavar="FILE", help="default: GPT-2, which is downloaded")
    parser.add_argument(
        "--directory", default=".", help="on the disk to measure (default: the current one)"
    )
    parser.add_argument(
        "--mebibytes", type=int, default=1024, help="the file's size (default: %(default)s)"
    )
    json_file.add_option(parser)
    return parser


if __name__ == "__main__":
    sys.exit(main())

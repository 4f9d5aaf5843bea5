"""Copy the checkpoint that `tensorferry serve` offers into a safetensors file."""

import argparse
import os
import time

import tensorferry as ferry
from tensorferry._storage.paths import printable
from tensorferry._storage.serving import Download
from tensorferry.cli._terminal import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ticket", metavar="TICKET", help="as `tensorferry serve` printed it")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="PATH",
        help="the file to write, or a folder for model.safetensors",
    )


def run(arguments: argparse.Namespace) -> int:
    path = arguments.output
    with ferry.Engine() as engine:
        start = time.perf_counter()
        download = Download(engine, arguments.ticket)
        if path.endswith(os.sep) or os.path.isdir(path):
            os.makedirs(path, exist_ok=True)
            path = os.path.join(path, "model.safetensors")
        nbytes = download.remote.nbytes
        with Progress("Pulling", nbytes) as progress:
            download.save(path, progress.advance)
        seconds = time.perf_counter() - start
        transport = download.remote.transport
    print(f"Wrote {printable(path)}: {nbytes / 1e6:.1f} MB over {transport} in {seconds:.2f} s")
    return 0

"""Copy the checkpoint that `tensorferry serve` offers into a safetensors file."""

import argparse
import contextlib
import getpass
import os
import sys
import time

import tensorferry as ferry
from tensorferry._storage.paths import printable
from tensorferry._storage.serving import Download
from tensorferry.cli import _process_list
from tensorferry.cli._terminal import Progress

_MAX_TICKET_LETTERS = 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ticket",
        nargs="?",
        metavar="TICKET",
        help="as `tensorferry serve` printed it, or - for standard input; by default "
        "TENSORFERRY_TICKET, or else standard input",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="PATH",
        help="the file to write, or a folder for model.safetensors",
    )


def run(arguments: argparse.Namespace) -> int:
    ticket, path = _ticket(arguments), arguments.output
    with ferry.Engine() as engine:
        start = time.perf_counter()
        download = Download(engine, ticket)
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


def _ticket(arguments: argparse.Namespace) -> str:
    given: str | None = arguments.ticket
    if given is not None and given != "-":
        _process_list.hide(given)
        return given
    if given is None and (text := os.environ.get("TENSORFERRY_TICKET")):
        return text
    text = ""
    with contextlib.suppress(EOFError):
        if sys.stdin and sys.stdin.isatty():
            text = getpass.getpass("Ticket: ")
        elif sys.stdin:
            # One line, since `tensorferry serve` keeps its end of a pipe open.
            text = sys.stdin.buffer.readline(_MAX_TICKET_LETTERS).decode(errors="replace")
    if not text.strip():
        arguments.parser.error("give the ticket on standard input or in TENSORFERRY_TICKET")
    return text

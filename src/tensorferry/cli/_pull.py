"""Copy the checkpoint that `tensorferry serve` offers into a safetensors file or a folder."""

import argparse
import contextlib
import getpass
import os
import sys
import time

import tensorferry as ferry
from tensorferry._engine.address import Address, address_towards
from tensorferry._storage.paths import printable
from tensorferry._storage.pulling import Pull
from tensorferry.cli import _process_list
from tensorferry.cli._terminal import Progress

_MAX_TICKET_LETTERS = 1 << 16
_LOOKUP_SECONDS = 30.0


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
        help="the file to write, or a folder for the weights and the model's other files",
    )
    parser.add_argument(
        "--no-relay",
        action="store_true",
        help="neither read from other hosts that pull at the same time, nor serve them",
    )


def run(arguments: argparse.Namespace) -> int:
    ticket, path = ferry.Ticket.parse(_ticket(arguments)), arguments.output
    relay, start = not arguments.no_relay, time.perf_counter()
    host = _address_towards(ticket) if relay else "127.0.0.1"
    with (
        ferry.Engine(str(Address(host, 0))) as engine,
        Pull(engine, ticket) as pull,
        Progress("Pulling", pull.nbytes) as progress,
    ):
        others: list[str] = []
        if path.endswith(os.sep) or os.path.isdir(path):
            path, *others = pull.to_folder(path, relay, progress.reach)
        else:
            pull.to_file(path, relay, progress.reach)
    seconds = time.perf_counter() - start
    size = f"{pull.nbytes / 1e6:.1f} MB"
    print(f"Wrote {printable(path)}: {size} over {pull.transport} in {seconds:.2f} s")
    if pull.has_others and not others:
        print(
            "The server has the model's other files too: end PATH with / to get them",
            file=sys.stderr,
        )
    for other in others:
        print(f"Wrote {printable(other)}")
    return 0


def _address_towards(ticket: ferry.Ticket) -> str:
    """This host's address on the server's network, where the other hosts that pull are too."""
    with contextlib.suppress(OSError):  # Opening the ticket reports what is wrong.
        return address_towards(Address.parse(ticket.address).resolve(_LOOKUP_SECONDS)[0])
    return "127.0.0.1"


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

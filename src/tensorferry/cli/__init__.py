"""The ``tensorferry`` command."""

import argparse
import sys
from collections.abc import Sequence

import tensorferry
from tensorferry.cli import _bench, _demo, _doctor, _key, _pull, _run, _serve

__all__ = ["main"]

# Each has a docstring for its help, `add_arguments(parser)` and `run(arguments) -> int`.
_COMMANDS = {
    "demo": _demo,
    "bench": _bench,
    "doctor": _doctor,
    "key": _key,
    "run": _run,
    "serve": _serve,
    "pull": _pull,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tensorferry", description=tensorferry.__doc__)
    parser.add_argument("--version", action="version", version=tensorferry.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(parser=command)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        status: int = _COMMANDS[arguments.command].run(arguments)
    except (tensorferry.FerryError, OSError, MemoryError) as error:
        print(f"tensorferry {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status

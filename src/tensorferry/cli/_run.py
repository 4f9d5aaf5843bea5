"""Run an unchanged Python program with the vendors' import names bound to our drop-ins."""

import argparse
import os
import sys

from tensorferry import compat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.script if arguments.module is None else arguments.module):
        arguments.parser.error("name a script, or a module after -m")
    program = [*(["-m", *arguments.module] if arguments.module else []), *arguments.script]
    compat.install()
    # A new interpreter in this process's place has the argv, signals and status of a plain run.
    os.execv(sys.executable, [sys.executable, *program])

"""Run an unchanged Python program with the vendors' import names bound to our drop-ins."""

import argparse
import importlib.util
import os
import sys

from tensorferry import UnavailableError, compat
from tensorferry.compat import _npu_hooks

_MAX_NPUS = 127  # torch keeps a device's index in a signed byte.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--emulate-npu N] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--emulate-npu",
        type=int,
        metavar="N",
        help="provide torch_npu, the devices npu:0 to npu:N-1 over host memory, and Ray's NPUs",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.script if arguments.module is None else arguments.module):
        arguments.parser.error("name a script, or a module after -m")
    program = [*(["-m", *arguments.module] if arguments.module else []), *arguments.script]
    if arguments.emulate_npu is not None:
        if not 1 <= arguments.emulate_npu <= _MAX_NPUS:
            arguments.parser.error(f"--emulate-npu takes a number from 1 to {_MAX_NPUS}")
        _emulate_npus(arguments.emulate_npu)
    compat.install()
    # A new interpreter in this process's place has the argv, signals and status of a plain run.
    os.execv(sys.executable, [sys.executable, *program])


def _emulate_npus(count: int) -> None:
    """The program's interpreter, and every one below it, acts on the variable at start-up."""
    real = importlib.util.find_spec("torch_npu")
    if real is not None and real.origin is not None:
        raise UnavailableError(_npu_hooks.refusal(real.origin))
    if importlib.util.find_spec("torch") is None:
        raise UnavailableError("the emulated NPU needs torch: pip install 'tensorferry[torch]'")
    os.environ[_npu_hooks.VARIABLE] = str(count)
    devices = "npu:0" if count == 1 else f"npu:0 to npu:{count - 1}"
    print(f"tensorferry: emulating {devices} in host memory", file=sys.stderr, flush=True)

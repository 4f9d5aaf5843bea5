"""Starting programs and children on the emulated NPU."""

import sys


def emulating(count):
    """The command that takes the place of the interpreter."""
    return [sys.executable, "-m", "tensorferry", "run", "--emulate-npu", str(count)]


def launcher(count):
    """For a `Child`, whose command starts with the interpreter."""
    return ["sh", "-c", f'exec "$0" {" ".join(emulating(count)[1:])} "$@"']

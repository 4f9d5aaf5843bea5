"""The main program of a `Worker` process."""

import ctypes
import pkgutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


def main(descriptor: int) -> None:
    # A paused worker would never notice its connection closing.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    connection = Connection(descriptor)
    served: object = None
    while True:
        name, arguments = connection.recv()
        try:
            if served is None:
                served = pkgutil.resolve_name(name)(*arguments)
                result = None
            else:
                result = getattr(served, name)(*arguments)
        except Exception as error:
            traceback.print_exc()
            connection.send((False, f"{type(error).__name__}: {error}"))
        else:
            connection.send((True, result))


if __name__ == "__main__":
    main(int(sys.argv[1]))

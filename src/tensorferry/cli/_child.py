"""The second process of the commands that need one."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tensorferry import FerryError, PeerLostError

T = TypeVar("T")


@contextlib.contextmanager
def in_child(service: Callable[..., AbstractContextManager[T]], *arguments: Any) -> Iterator[T]:
    """Enter ``service(*arguments)`` in a new process, and give its value."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(theirs, service, arguments), daemon=True)
    child.start()
    theirs.close()
    try:
        try:
            value, error = ours.recv()
        except EOFError:
            child.join()
            raise PeerLostError(f"the second process ended with status {child.exitcode}") from None
        if error is not None:
            raise error
        yield value
    finally:
        child.kill()
        child.join()
        ours.close()


def _serve(
    parent: Connection, service: Callable[..., AbstractContextManager[Any]], arguments: Any
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C for both.
    try:
        with service(*arguments) as value:
            parent.send((value, None))
            with contextlib.suppress(EOFError):
                parent.recv()  # Ends with the parent, however that ends.
    except (FerryError, OSError, MemoryError) as error:
        parent.send((None, error))

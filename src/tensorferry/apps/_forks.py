"""Locks and runs across fork. A child has none of the threads that held or ran them."""

import os
import threading
import weakref
from typing import Protocol


class _Inheritable(Protocol):
    def _after_fork(self) -> None: ...


_watched: weakref.WeakSet[_Inheritable] = weakref.WeakSet()


def watch(inheritable: _Inheritable) -> None:
    _watched.add(inheritable)


def _in_child() -> None:
    for each in list(_watched):
        each._after_fork()


os.register_at_fork(after_in_child=_in_child)


class Lock:
    """A lock that is free in a forked child."""

    def __init__(self) -> None:
        self._after_fork()
        watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def acquire(self, timeout: float = -1) -> bool:
        return self._lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX))

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()

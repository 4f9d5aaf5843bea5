"""Clean-up at the end of a forked ``multiprocessing`` child, which never runs ``atexit``."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable

_callbacks: dict[Callable[[], object], None] = {}
os.register_at_fork(after_in_child=_callbacks.clear)


def at_child_exit(callback: Callable[[], object]) -> None:
    """In a forked ``multiprocessing`` child only, run ``callback`` once its threads have ended."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return
    if multiprocessing.get_start_method(allow_none=True) == "spawn":
        return
    if not _callbacks:
        from multiprocessing.util import Finalize

        # Finalizers run before the child waits for its threads, which may still be at work.
        Finalize(None, threading.Thread(target=_run_last, daemon=False).start, exitpriority=0)
    _callbacks[callback] = None


def _run_last() -> None:
    while others := [
        thread
        for thread in threading.enumerate()
        if thread.is_alive() and not thread.daemon and thread is not threading.current_thread()
    ]:
        others[0].join()
    with contextlib.ExitStack() as every:
        for callback in _callbacks:
            every.callback(callback)

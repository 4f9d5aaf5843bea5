"""Helpers for tests that run in several processes."""

import contextlib
import queue
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from typing import Any


def run_in_subprocess(
    target: Callable[..., object], error_queue: Any, *args: Any, **kwargs: Any
) -> None:
    """A process's main function, which also puts any traceback on the queue."""
    try:
        target(*args, **kwargs)
    except Exception:
        error_queue.put(traceback.format_exc())
        raise


def join_processes(processes: Iterable[BaseProcess], timeout: float) -> None:
    """Wait for them to end, for ``timeout`` seconds in all."""
    deadline = time.monotonic() + timeout
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))


def terminate_process(
    process: BaseProcess, kill_wait: float = 3.0, error_queue: Any = None
) -> None:
    """Kill it if it still runs, and raise ``RuntimeError`` unless it had ended well."""
    process.kill()
    process.join(kill_wait)
    if process.exitcode == 0:
        return
    details = ""
    if error_queue is not None:
        with contextlib.suppress(queue.Empty):
            details = f"\n{error_queue.get_nowait()}"
    raise RuntimeError(f"Process did not exit cleanly (exit code: {process.exitcode}){details}")

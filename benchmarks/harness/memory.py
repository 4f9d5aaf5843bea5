"""Watches the private memory of other processes."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_POLL_SECONDS = 0.001


def private_bytes(pid: int) -> int:
    """Resident anonymous memory, which leaves out shared mappings and files."""
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("RssAnon:"):
            return int(line.split()[1]) * 1024
    return 0  # A process that has exited has no such line.


def peak_growth(pids: Sequence[int], action: Callable[[], object]) -> list[int]:
    """The most private bytes that each process added during `action`.

    It polls, because the kernel's own high-water mark counts shared mappings too.
    """
    before = [private_bytes(pid) for pid in pids]
    finished = threading.Event()

    def watch() -> list[int]:
        peaks = before
        while True:
            last_look = finished.wait(_POLL_SECONDS)
            peaks = [max(peak, private_bytes(pid)) for peak, pid in zip(peaks, pids, strict=True)]
            if last_look:
                return peaks

    with ThreadPoolExecutor(1) as executor:
        watcher = executor.submit(watch)
        try:
            action()
        finally:
            finished.set()
    return [peak - start for peak, start in zip(watcher.result(), before, strict=True)]

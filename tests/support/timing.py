"""Deadlines and background work. The deadlines tell a hang from a loaded machine, nothing finer."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

# An emulated machine takes this many times as long.
SLOWDOWN = 10 if os.environ.get("TEST_RDMA") == "guest" else 1
# The timeout given to a transfer that can never finish.
BRIEF = 0.2 * SLOWDOWN
# The limit for what should happen at once: far below the engine's default timeout of 30 s.
PROMPT = 5.0 * SLOWDOWN
# The limit for ordinary work.
PATIENCE = 60.0 * SLOWDOWN


@contextlib.contextmanager
def promptly(limit=PROMPT):
    started = time.monotonic()
    yield
    took = time.monotonic() - started
    if took > limit:
        raise AssertionError(f"took {took:.1f} s, more than {limit} s")


def eventually(condition, limit=PROMPT):
    """Poll until `condition()` is true."""
    __tracebackhide__ = True
    deadline = time.monotonic() + limit
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"still not true after {limit} s")
        time.sleep(0.002)


def settle():
    """Give something that must not happen the time to happen."""
    time.sleep(0.1)


def in_threads(count, work):
    """Run `work(index)` in `count` threads that start together, and return the results."""
    barrier = threading.Barrier(count)

    def run(index):
        barrier.wait()
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


class Loop:
    """Calls `step` over and over in a daemon thread, until it raises or is stopped."""

    def __init__(self, step):
        self.rounds = 0
        self._error = None
        self._stopping = False
        self._thread = threading.Thread(target=self._run, args=(step,), daemon=True)
        self._thread.start()

    def _run(self, step):
        try:
            while not self._stopping:
                step()
                self.rounds += 1
        except BaseException as error:
            self._error = error

    def advance(self, rounds=2):
        """Wait for that many more rounds."""
        goal = self.rounds + rounds
        eventually(lambda: self.rounds >= goal or self._error is not None, PATIENCE)
        if self._error is not None:
            raise self._error

    def join(self, limit=PROMPT):
        """Wait for the loop to end, and raise what ended it."""
        self._thread.join(limit)
        if self._thread.is_alive():
            self._stopping = True
            raise AssertionError(f"the loop is still running after {limit} s")
        if self._error is not None:
            raise self._error

    def stop(self):
        self._stopping = True
        self.join(PATIENCE)

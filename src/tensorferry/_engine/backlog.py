"""The background transfers that have to wait for a peer before they can start."""

import collections
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tensorferry import _native
from tensorferry._engine.closing import ClosingWriter
from tensorferry._engine.stats import code_of
from tensorferry._errors import ClosedError, TransferCancelledError, TransferTimeoutError

_CHECK_SECONDS = 0.05
_CLOSED = code_of(TransferCancelledError()), "it was cancelled by a close"


class _Job(NamedTuple):
    operation: _native.CompoundOp
    run: Callable[[], object]
    timeout: float
    queued_at: float

    def time_out(self) -> None:
        cause = f"timed out after {self.timeout:g} s: the peer has not answered"
        self.operation.seal(code_of(TransferTimeoutError()), cause)


class Backlog(ClosingWriter):
    """Runs jobs in order on a thread, which ends with the last. Closing it ends their operations.

    A job adds the parts of its operation, or raises the operation's failure.
    """

    def __init__(self, engine: _native.Engine) -> None:
        self.lock = threading.RLock()
        self._engine = engine
        self._queue: collections.deque[_Job] = collections.deque()  # The first is running.
        self._longest_timeout = 0.0
        self._waiting_since = math.inf
        self._watching = False
        self._tracked: dict[_native.CompoundOp, bool] = {}  # Each with whether it changes the peer.
        self._prune_at = 16

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def track(self, operation: _native.CompoundOp, writes: bool) -> None:
        """Closing ends this operation too. Call it under the lock."""
        if len(self._tracked) >= self._prune_at:
            self._tracked = {each: flag for each, flag in self._tracked.items() if not each.done()}
            self._prune_at = 2 * len(self._tracked) + 16
        self._tracked[operation.share() if writes else operation] = writes

    def add(
        self,
        operation: _native.CompoundOp,
        writes: bool,
        run: Callable[[_native.CompoundOp], object],
        timeout: float,
    ) -> None:
        """Call it under the lock."""
        own = operation.share()
        if not self._queue:
            threading.Thread(target=self._serve, name="ferry-backlog", daemon=True).start()
            self._longest_timeout = timeout
        elif timeout < self._longest_timeout and not self._watching:
            threading.Thread(target=self._watch, name="ferry-backlog", daemon=True).start()
            self._watching = True
        self._longest_timeout = max(self._longest_timeout, timeout)
        self._queue.append(_Job(own, lambda: run(own), timeout, time.monotonic()))
        self.track(operation, writes)

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """While the running job waits for its own bytes, those behind it are not stalled."""
        self._waiting_since = math.inf
        try:
            yield
        finally:
            self._waiting_since = time.monotonic()

    def close(self) -> None:
        """Return once no operation touches memory. A write that this cancels counts as failed."""
        for operation in self._take_tracked():
            operation.seal(*_CLOSED)
            operation.ends_within(math.inf)

    def abort(self) -> None:
        for operation in self._take_tracked():
            operation.cancel()

    def _finish_writes(self) -> None:
        for operation, writes in [] if self._engine.inherited else list(self._tracked.items()):
            if writes:
                operation.ends_within(math.inf)

    def _take_tracked(self) -> list[_native.CompoundOp]:
        if self._engine.inherited:  # First, since a fork may leave the lock held.
            return []
        with self.lock:
            tracked, self._tracked = self._tracked, {}
        return list(tracked)

    def _serve(self) -> None:
        while True:
            with self.lock:
                job, self._waiting_since = self._queue[0], time.monotonic()
            outcome, waited = (0, ""), -1.0
            try:
                if not job.operation.done():
                    job.run()
            except ClosedError:
                outcome = _CLOSED
            except Exception as error:
                # The operation names its verb and its peer itself.
                outcome = code_of(error), str(error).split(" failed: ", 1)[-1]
                if isinstance(error, TransferTimeoutError):
                    waited = job.timeout
            with self.lock:
                self._queue.popleft()
                self._waiting_since = math.inf
                job.operation.seal(*outcome)
                # The jobs behind it would each wait as long again for the same silent peer.
                for other in self._queue if waited >= 0 else ():
                    if other.timeout <= waited:
                        other.time_out()
                if not self._queue:
                    return

    def _watch(self) -> None:
        """Times out the jobs that wait behind a more patient one."""
        while True:
            time.sleep(_CHECK_SECONDS)
            with self.lock:
                now = time.monotonic()
                for job in itertools.islice(self._queue, 1, None):
                    if now - max(job.queued_at, self._waiting_since) > job.timeout:
                        job.time_out()
                if not self._queue:
                    self._watching = False
                    return

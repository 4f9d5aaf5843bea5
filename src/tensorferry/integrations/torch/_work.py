"""What an operation returns, and the thread that runs asynchronous ones in order."""

import atexit
import concurrent.futures
import threading
from collections.abc import Callable
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from tensorferry._collectives import Delivery, QueuedReceive
from tensorferry._errors import TransferTimeoutError
from tensorferry.integrations.torch._unseen import UnseenWork

_NO_TIMEOUT = timedelta(0)


class Work(dist.Work):  # type: ignore[misc]
    """A ``Work`` that is already complete."""

    def __init__(self, tensors: Any) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def result(self) -> Any:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        # Only an exception in a callback makes a future that C++, and so DDP, sees as failed.
        ended = torch.futures.Future()
        future = ended.then(lambda _: self.result())
        self._when_ended(lambda: ended.set_result(None))
        return future

    def end_profiler_event(self, end: Callable[[], None]) -> None:
        """Have ``end`` called when the operation is over."""
        self._when_ended(end)

    def _when_ended(self, callback: Callable[[], None]) -> None:
        callback()


class BackgroundWork(Work):
    is_send = False

    def __init__(self, tensors: Any, unseen: UnseenWork) -> None:
        super().__init__(tensors)
        self._unseen = unseen

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        try:
            self.finish(timeout.total_seconds() or None)
        except Exception:
            if self.is_completed():
                self._unseen.forget(self)
                self._unseen.note_raised()
            raise
        self._unseen.forget(self)
        return True

    def finish(self, timeout: float | None = None) -> None:
        """Like ``wait``, but its outcome does not count as seen."""
        raise NotImplementedError


class QueuedWork(BackgroundWork):
    def __init__(self, tensors: Any, unseen: UnseenWork) -> None:
        super().__init__(tensors, unseen)
        self._outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def run(self, call: Callable[[], None]) -> None:
        """Make the call, and then the callbacks of its futures."""
        try:
            call()
        except Exception as error:
            self._unseen.add(self)
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)

    def finish(self, timeout: float | None = None) -> None:
        try:
            error = self._outcome.exception(timeout)
        except TimeoutError:
            raise TransferTimeoutError(
                "the wait timed out, and the call is still running"
            ) from None
        if error is not None:
            raise error

    def is_completed(self) -> bool:
        return self._outcome.done()

    def _when_ended(self, callback: Callable[[], None]) -> None:
        self._outcome.add_done_callback(lambda _: callback())


class PairWork(BackgroundWork):
    def __init__(
        self, tensors: Any, unseen: UnseenWork, delivery: Delivery | QueuedReceive
    ) -> None:
        super().__init__(tensors, unseen)
        self._delivery, self.is_send = delivery, not delivery.receives
        self._end_event: Callable[[], None] | None = None
        unseen.add(self)

    def finish(self, timeout: float | None = None) -> None:
        try:
            self._delivery.wait(timeout)
        finally:
            end, self._end_event = self._end_event, None
            if end is not None:
                end()

    def end_profiler_event(self, end: Callable[[], None]) -> None:
        # As in Gloo, the event lasts until the wait returns, since no thread watches a message.
        self._end_event = end

    def is_completed(self) -> bool:
        return self._delivery.done()

    def _source_rank(self) -> int:
        return self._delivery.peer

    source_rank = _source_rank

    def _when_ended(self, callback: Callable[[], None]) -> None:
        threading.Thread(target=callback, name="ferry-torch", daemon=True).start()


_Job: TypeAlias = tuple[QueuedWork, Callable[[], None], threading.Event]


class CallQueue:
    """Runs calls in the order given: on the caller's thread if it waits anyway, or on its own.

    A call that a future's callback makes, as DDP's hooks do, comes right after the one whose future
    that is. So the order is the same on every rank, and the callback may wait for its call.
    """

    def __init__(self, interrupt: Callable[[], None]) -> None:
        self._interrupt = interrupt
        self._queue: SimpleQueue[_Job | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._last_ended = threading.Event()
        self._last_ended.set()

    def drain(self) -> None:
        thread = self._thread
        # In a forked child the thread is not alive.
        if thread is not None and thread is not threading.current_thread() and thread.is_alive():
            self._last_ended.wait()

    def start(self, work: QueuedWork, call: Callable[[], None]) -> QueuedWork:
        if threading.current_thread() is self._thread:
            work.run(call)
            return work
        with self._lock:
            ended = threading.Event()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="ferry-torch", daemon=True)
                self._thread.start()
                # A thread that is inside torch when the interpreter exits aborts the process.
                atexit.register(self.stop)
            self._queue.put((work, call, ended))
            self._last_ended = ended
        return work

    def stop(self) -> None:
        """Fail what is still queued, and end the thread."""
        self._interrupt()
        with self._lock:
            thread, self._thread = self._thread, None
        if thread is not None:
            atexit.unregister(self.stop)
            self._queue.put(None)
            if thread is not threading.current_thread():
                thread.join()

    def _serve(self) -> None:
        while job := self._queue.get():
            work, call, ended = job
            work.run(call)
            del job, work, call  # They hold tensors.
            ended.set()

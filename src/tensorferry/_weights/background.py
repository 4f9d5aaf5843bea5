"""A call that runs in a thread of its own."""

import concurrent.futures
import threading
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from tensorferry._engine.settings import checked_timeout
from tensorferry._errors import TransferCancelledError, TransferTimeoutError
from tensorferry._weights.waiting import Waiter

T = TypeVar("T")


class Background(Generic[T]):
    """Ctrl-C in ``wait`` cancels it, and so does cancelling a task that awaits it."""

    def __init__(self, work: Callable[[Waiter], T], waiter: Waiter | None = None) -> None:
        self._waiter = waiter or Waiter()
        self._future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._future.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=[work], name="ferry-fetch", daemon=True).start()

    def done(self) -> bool:
        """Whether it has ended, in success or not."""
        return self._future.done()

    def wait(self, timeout: float | None = None) -> T:
        """Return what the blocking call would, or raise what it would.

        If ``timeout`` seconds pass first, raise ``TransferTimeoutError`` and leave it running.
        """
        seconds = min(checked_timeout(timeout, threading.TIMEOUT_MAX), threading.TIMEOUT_MAX)
        try:
            concurrent.futures.wait([self._future], seconds)
        except BaseException:
            self.cancel()
            raise
        if not self._future.done():
            raise TransferTimeoutError(f"the prefetch is still running after {seconds:g} s")
        return self._future.result()

    def cancel(self) -> bool:
        """End it. False if it had already ended."""
        self._waiter.cancel()
        return self._end(self._future.set_exception, TransferCancelledError("it was cancelled"))

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # Imported late because it is slow; an async caller has it already.

        try:
            return (yield from asyncio.wrap_future(self._future).__await__())
        except asyncio.CancelledError:
            self.cancel()
            raise

    def _run(self, work: Callable[[Waiter], T]) -> None:
        try:
            self._end(self._future.set_result, work(self._waiter))
        except BaseException as error:
            self._end(self._future.set_exception, error)

    def _end(self, setter: Callable[[Any], None], outcome: object) -> bool:
        try:
            setter(outcome)
        except concurrent.futures.InvalidStateError:
            return False
        return True

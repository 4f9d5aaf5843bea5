"""The handle on a transfer in the background."""

from abc import abstractmethod
from collections.abc import Coroutine, Generator
from typing import Any, NamedTuple, NoReturn, TypeVar

from tensorferry import _native

T = TypeVar("T")


class Timings(NamedTuple):
    """The timings of a transfer, in seconds."""

    queued: float
    """From its start until it began to move: behind other transfers, or a device's stream."""
    moving: float
    """From then until it ended."""


class Handle(Coroutine[Any, None, T]):
    """Native work that can be awaited.

    It is a coroutine, so that asyncio makes a task of it directly. A task around a mere awaitable
    that is cancelled before its first step would never tell it.
    """

    __slots__ = ("_pending",)

    _pending: _native.Pending

    @abstractmethod
    def wait(self, timeout: float | None = None) -> T: ...

    def send(self, value: None, /) -> Any:
        from tensorferry._engine.awaiting import future_of  # Importing asyncio takes a while.

        if self._pending.done():
            raise StopIteration(self.wait())
        return next(future_of(self._pending).__await__())

    def throw(self, error: Any, *_: Any) -> NoReturn:
        self.close()
        raise error

    def close(self) -> None:
        self._pending.cancel()


class Transfer(Handle[T]):
    """What a ``start_`` verb returns. The buffer is the transfer's until it is done.

    Dropping the handle leaves the transfer running. Ctrl-C in ``wait`` cancels it, and so does
    cancelling a task that awaits it.
    """

    __slots__ = ("_result", "_source")

    def __init__(self, source: object, pending: _native.Pending, result: T) -> None:
        self._source = source  # An engine that nothing refers to closes itself.
        self._pending = pending
        self._result = result

    @property
    def transport(self) -> str:
        """The transport that carries it. A write picks its own."""
        return _native.transport_of(self._pending)

    @property
    def passed_over(self) -> dict[str, str]:
        """Once it is done, each faster transport that was tried and refused, with the reason."""
        return _native.passed_over_by(self._pending)

    @property
    def nbytes(self) -> int:
        return _native.nbytes_of(self._pending)

    @property
    def timings(self) -> Timings | None:
        """The transfer's timings. None until it is done, and for a file's sync."""
        seconds = _native.timings_of(self._pending)
        return None if seconds is None else Timings(*seconds)

    def done(self) -> bool:
        """Whether it has ended, in success or not."""
        return self._pending.done()

    def wait(self, timeout: float | None = None) -> T:
        """Return what the blocking verb would, or raise what it would.

        If ``timeout`` seconds pass first, raise ``TransferTimeoutError`` and leave it running.
        """
        self._pending.wait(timeout)
        return self._result

    def cancel(self) -> bool:
        """End it, and return once nothing touches its buffer. False if it had already ended."""
        return self._pending.cancel()

    def __await__(self) -> Generator[Any, None, T]:
        from tensorferry._engine.awaiting import ended  # Importing asyncio takes a while.

        yield from ended(self._pending).__await__()
        return self.wait()


class CompoundTransfer(Transfer[T]):
    """Its parts are transfers in single regions. It has no transport until one has started."""

    __slots__ = ("_nbytes",)

    def __init__(self, source: object, pending: _native.Pending, result: T, nbytes: int) -> None:
        self._source, self._pending, self._result, self._nbytes = source, pending, result, nbytes

    @property
    def nbytes(self) -> int:
        return self._nbytes

"""A lasting connection to a share, which keeps a tree in step with it."""

import contextlib
import math
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, TypeVar

from tensorferry._engine.closing import Closing
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.settings import checked_timeout
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import ClosedError, TransferTimeoutError
from tensorferry._plan.destination import Destination, Filling
from tensorferry._weights import group as groups
from tensorferry._weights.background import Background
from tensorferry._weights.client import ShareClient, Wish
from tensorferry._weights.relaying import Stager
from tensorferry._weights.source import Identity, Manifests, Source
from tensorferry._weights.staging import Arrival
from tensorferry._weights.streaming import TensorStream, array_kind
from tensorferry._weights.urls import ticket_or_url
from tensorferry._weights.waiting import Waiter

T = TypeVar("T")

# A commit waits this long at most for the share to hear of it.
_REPORT_SECONDS = 0.05
# However short its timeout, a call waits this long for one that has just been cancelled to end.
_TURN_SECONDS = 0.5


class Staged:
    """A version that has arrived whole. Committing it depends on no other process."""

    def __init__(self, subscription: "Subscription", arrival: Arrival) -> None:
        self._subscription = subscription
        self._arrival: Arrival | None = arrival
        self._version = arrival.identity.number

    @property
    def version(self) -> int:
        return self._version

    def commit(self, *, stream: object = None) -> int:
        """Put the version in ``into``, and return its number."""
        if self._arrival is None:
            raise ClosedError(f"version {self._version} has been committed already")
        self._subscription._commit(self._arrival, None, stream)
        self._arrival = None
        return self._version

    def __repr__(self) -> str:
        return f"<Staged version {self._version}{'' if self._arrival else ', committed'}>"


class Prefetch(Background[Staged]):
    """What ``start_prefetch`` returns. It can be awaited."""


class Subscription(Closing):
    """What ``engine.subscribe`` returns. Calls from several threads take turns.

    Each call takes the newest version from ``min_version`` on, or exactly ``version``. With
    ``newer``, it waits for one that ``into`` has not had. ``timeout`` limits the time in which no
    version is published, no byte arrives, or a named share is not there.
    """

    def __init__(
        self,
        engine: CoreEngine,
        manifests: Manifests,
        target: Ticket | str,
        into: Any,
        names: Iterable[str] | None,
        cast: bool,
        group: Any,
        relay: bool,
    ) -> None:
        engine._require_open()
        self._engine = engine
        self._manifests = manifests
        self._tree = self._into = into
        self._held: Identity | None = None
        self._closed = False
        self._waiter: Waiter | None = None
        self._fetch_lock, self._into_lock = threading.Lock(), threading.RLock()
        self._group = groups.join(engine, group)
        try:
            with self._group.call(Waiter()):
                self._client = ShareClient(engine, ticket_or_url(target), manifests, patient=True)
                self._destination = Destination("the share", names, bool(cast), guarded=True)
                self._destination.look_at(into)
                self._group.barrier()
        except BaseException:
            self._group.close()
            raise
        self._stager = Stager(self._client, relay)
        self._release = weakref.finalize(self, _close_all, self._stager, self._client, self._group)
        self._release.atexit = False
        engine._adopt(self)

    @property
    def version(self) -> int | None:
        """The version that ``into`` has. None before the first one."""
        return self._held.number if self._held else None

    @property
    def tree(self) -> Any:
        """``into`` or, if there is none, the new tree that the last version came as."""
        return self._tree

    @property
    def closed(self) -> bool:
        return self._closed

    def sync(
        self,
        min_version: int = 0,
        version: int | None = None,
        *,
        newer: bool = False,
        timeout: float | None = None,
        stream: object = None,
    ) -> int:
        """Bring ``into`` to a version, and return its number. A failure leaves it as it was."""

        def get(source: Source) -> tuple[Arrival, Filling]:
            with self._into_lock:
                filling = self._destination.begin(
                    self._into, source.manifest, source.values, stream
                )
            return Arrival.of(source, self._stager.stage(source, filling.plan)), filling

        with self._turn(waiter := Waiter(), timeout):
            with self._group.call(waiter):
                arrival, filling = self._obtain(min_version, version, newer, timeout, get, waiter)
            self._commit(arrival, filling, stream)
        return arrival.identity.number

    async def sync_async(
        self,
        min_version: int = 0,
        version: int | None = None,
        *,
        newer: bool = False,
        timeout: float | None = None,
        stream: object = None,
    ) -> int:
        """The commit runs on the loop's thread, so no other task sees ``into`` half written."""
        staged = await self.start_prefetch(min_version, version, newer=newer, timeout=timeout)
        return staged.commit(stream=stream)

    def prefetch(
        self,
        min_version: int = 0,
        version: int | None = None,
        *,
        newer: bool = False,
        timeout: float | None = None,
    ) -> Staged:
        """Bring a version here, and leave ``into`` alone."""
        return self._prefetcher(min_version, version, newer, timeout)(Waiter())

    def start_prefetch(
        self,
        min_version: int = 0,
        version: int | None = None,
        *,
        newer: bool = False,
        timeout: float | None = None,
    ) -> Prefetch:
        """Like ``prefetch``, in the background."""
        return Prefetch(self._prefetcher(min_version, version, newer, timeout))

    def tensors(
        self,
        min_version: int = 0,
        max_bytes: int = 1 << 30,
        *,
        version: int | None = None,
        newer: bool = False,
        timeout: float | None = None,
        framework: str | None = None,
        device: object = None,
    ) -> Iterator[tuple[str, Any]]:
        """Yield the name and a new, whole copy of each tensor of one version.

        If there is no ``into``, that is the subscription's ``version`` once the last has come.
        ``framework`` and ``device`` are as for ``load``, and by default those of the source.
        """
        wish = self._wish(min_version, version, newer)
        return self._stream(wish, max_bytes, timeout, framework, device).blocking()

    def tensors_async(
        self,
        min_version: int = 0,
        max_bytes: int = 1 << 30,
        *,
        version: int | None = None,
        newer: bool = False,
        timeout: float | None = None,
        framework: str | None = None,
        device: object = None,
    ) -> AsyncIterator[tuple[str, Any]]:
        """Like ``tensors``, for ``async for``."""
        wish = self._wish(min_version, version, newer)
        return self._stream(wish, max_bytes, timeout, framework, device).awaiting()

    def close(self) -> None:
        """Cancel what is running, stop relaying, and free the staged bytes."""
        self._closed = True
        if (
            self._engine._native.inherited
        ):  # A thread of the parent may have held a lock at the fork.
            self._release.detach()
            return
        if waiter := self._waiter:
            waiter.cancel()
        self._release()

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"at version {self.version}"
        return f"<Subscription to {self._client.target.address}, {state}>"

    def _require_open(self) -> None:
        self._engine._require_open()
        if self._closed:
            raise ClosedError("the subscription is closed")

    def _wish(self, min_version: int, version: int | None, newer: bool) -> Wish:
        return Wish.of(min_version, version, self._held if newer else None)

    def _streamed(self, identity: Identity) -> None:
        if self._into is None:
            self._tree, self._held = None, identity

    def _stream(
        self,
        wish: Wish,
        max_bytes: int,
        timeout: float | None,
        framework: str | None,
        device: object,
    ) -> TensorStream:
        """It has its own connection, so one that is left unfinished holds up no other call."""
        self._require_open()
        client = ShareClient(self._engine, self._client.target, self._manifests, patient=True)
        limit = checked_timeout(timeout, self._engine._timeout)
        selection, kind = self._destination.selection, array_kind(framework, device)
        return TensorStream(client, selection, kind, wish, max_bytes, limit, self._streamed)

    @contextlib.contextmanager
    def _turn(self, waiter: Waiter, timeout: float | None) -> Iterator[None]:
        self._require_open()
        # A rank that gave up here would make one call fewer than the others.
        limit = (
            checked_timeout(timeout, self._engine._timeout) if self._group.size == 1 else math.inf
        )
        if not self._fetch_lock.acquire(
            timeout=min(max(limit, _TURN_SECONDS), threading.TIMEOUT_MAX)
        ):
            raise TransferTimeoutError(
                f"an earlier sync or prefetch is still running after {limit:g} s"
            )
        with contextlib.ExitStack() as turn:
            turn.callback(self._fetch_lock.release)
            self._waiter = waiter
            try:
                self._require_open()
                yield
            finally:
                self._waiter = None
                if (
                    self._closed
                ):  # The call may have connected again since another thread closed it.
                    _close_all(self._stager, self._client)

    def _obtain(
        self,
        min_version: int,
        version: int | None,
        newer: bool,
        timeout: float | None,
        get: Callable[[Source], T],
        waiter: Waiter,
    ) -> T:
        wish = self._wish(min_version, version, newer)
        limit = checked_timeout(timeout, self._engine._timeout)
        try:
            return self._client.obtain(wish, get, limit, waiter, self._group)
        finally:
            self._client.note(fetching=None)

    def _prefetcher(
        self, min_version: int, version: int | None, newer: bool, timeout: float | None
    ) -> Callable[[Waiter], Staged]:
        """Only the caller's thread looks at ``into``, since that can run a module's hooks."""

        def get(source: Source) -> Arrival:
            with self._into_lock:
                plan = self._destination.plan(source.manifest)
            return Arrival.of(source, self._stager.stage(source, plan))

        def prefetch(waiter: Waiter) -> Staged:
            with self._turn(waiter, timeout), self._group.call(waiter):
                if errors:  # Raised in here, it reaches the other ranks too.
                    raise errors.pop()
                return Staged(self, self._obtain(min_version, version, newer, timeout, get, waiter))

        self._require_open()
        errors: list[Exception] = []
        try:
            with self._into_lock:
                self._destination.look_at(self._into)
        except Exception as error:
            errors.append(error)
        return prefetch

    def _commit(self, arrival: Arrival, filling: Filling | None, stream: object) -> None:
        def on_filled(tree: Any) -> None:
            self._tree, self._held = tree, arrival.identity

        self._require_open()
        with self._into_lock:
            if filling is None:
                filling = self._destination.begin(
                    self._into, arrival.manifest, arrival.values, stream
                )
            filling.run(arrival.payload.carry_for(filling.plan), on_filled)
        if report := self._client.note(arrival.identity.share, version=arrival.identity.number):
            report.ends_within(_REPORT_SECONDS)


def _close_all(*parts: Closing) -> None:
    for part in parts:
        part.close()

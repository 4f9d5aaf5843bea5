"""``fetch``: one version of a share, with no connection that lasts."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.ticket import Ticket
from tensorferry._plan.destination import Destination, reading
from tensorferry._plan.paths import Selection
from tensorferry._weights.background import Background
from tensorferry._weights.client import ShareClient, Wish
from tensorferry._weights.source import Manifests, Source
from tensorferry._weights.staging import Arrival, stage
from tensorferry._weights.urls import ticket_or_url
from tensorferry._weights.waiting import Waiter

_KEPT_PLANS = 4


class Cache:
    """The manifests and plans of an engine's last few fetches."""

    def __init__(self) -> None:
        self.manifests = Manifests()
        self._lock = threading.Lock()
        self._destinations: dict[object, Destination] = {}

    @contextlib.contextmanager
    def destination(self, target: object, names: Selection, cast: bool) -> Iterator[Destination]:
        key = target, names.names, cast
        with self._lock:
            destination = self._destinations.pop(key, None)
        destination = destination or Destination("the share", names.names, cast)
        try:
            yield destination
        finally:
            destination.let_go()
        with self._lock:
            self._destinations[key] = destination
            if len(self._destinations) > _KEPT_PLANS:
                del self._destinations[next(iter(self._destinations))]


class Fetch:
    def __init__(
        self,
        engine: CoreEngine,
        cache: Cache,
        target: Ticket | str,
        into: Any,
        names: Iterable[str] | None,
        wish: Wish,
        cast: bool,
        timeout: float,
        stream: object,
    ) -> None:
        engine._require_open()
        self._client = ShareClient(engine, ticket_or_url(target), cache.manifests)
        self._destination = cache.destination(self._client.target, Selection(names), bool(cast))
        self._into = into
        self._wish = wish
        self._timeout = timeout
        self._stream = stream

    def run(self, atomic: bool) -> tuple[Any, int]:
        with self._destination as destination:
            return self._fill(destination, atomic, Waiter())

    async def run_async(self) -> tuple[Any, int]:
        """The loop's own thread fills ``into``, so a task that is cancelled has changed nothing."""

        def prefetch(waiter: Waiter) -> Arrival:
            def get(source: Source) -> Arrival:
                return Arrival.of(source, stage(source, destination.plan(source.manifest)))

            with self._client as client:
                return client.obtain(self._wish, get, self._timeout, waiter)

        with self._destination as destination:
            if self._into is None:
                return await Background(lambda waiter: self._fill(destination, False, waiter))
            destination.look_at(self._into)
            identity, manifest, values, payload = await Background(prefetch)
            filling = destination.begin(self._into, manifest, values, self._stream)
            return filling.run(payload.carry_for(filling.plan)), identity.number

    def _fill(self, destination: Destination, atomic: bool, waiter: Waiter) -> tuple[Any, int]:
        def get(source: Source) -> tuple[Any, int]:
            filling = destination.begin(self._into, source.manifest, source.values, self._stream)
            if self._into is None or not atomic:
                return filling.run(reading(source.read)), source.identity.number
            payload = stage(source, filling.plan)
            return filling.run(payload.carry_for(filling.plan)), source.identity.number

        with self._client as client:
            return client.obtain(self._wish, get, self._timeout, waiter)

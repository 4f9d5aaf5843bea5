"""The owner's side of a versioned tree of tensors."""

import contextlib
import operator
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorferry._buffers import devices
from tensorferry._engine.closing import Closing
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import ClosedError, InvalidArgumentError
from tensorferry._plan import casts, modules
from tensorferry._plan.describing import describe
from tensorferry._plan.paths import Selection
from tensorferry._plan.trees import Layout, TreeReader
from tensorferry._weights import group as groups
from tensorferry._weights import urls
from tensorferry._weights.board import Board
from tensorferry._weights.catalog import decode_notes
from tensorferry._weights.head import Head
from tensorferry._weights.stores import LiveTensors, Snapshots, Store
from tensorferry._weights.waiting import Waiter


class ReaderStatus(NamedTuple):
    peer: str
    """The address that the reader's engine gives for itself."""
    version: int | None
    """What a subscription last put in its ``into``."""
    fetching: int | None
    """What is on its way there now."""


class Share(Closing):
    """What ``engine.share`` returns."""

    def __init__(
        self,
        engine: CoreEngine,
        source: Any,
        *,
        name: str | None = None,
        group: Any = None,
        dtype: Any = None,
        version: int = 0,
        snapshot: bool = True,
        keep: int = 2,
        device: object = None,
        stream: object = None,
        extras: dict[str, Any] | None = None,
    ) -> None:
        engine._require_open()
        self._engine = engine
        self._source = source
        self._is_function = callable(source) and not modules.is_module(source)
        self._reader = TreeReader(Selection(None), fills=False, guarded=not self._is_function)
        self._layout: Layout | None = None  # The one that rank 0 knows of.
        self._live = not snapshot
        self._lock = threading.Lock()
        self._updater: int | None = None
        self._closed = False
        self._head: Head | None = None
        self._store: Store = LiveTensors(engine)
        self._group = groups.join(engine, group)
        try:
            with self._group.call(Waiter()):
                if operator.index(keep) < 1:
                    raise InvalidArgumentError(f"keep is 1 or more, not {keep}")
                name = None if name is None else urls.checked_name(name)
                self._floats = None if dtype is None else casts.float_spec(dtype)
                self._store = _store_for(engine, snapshot, dtype, device)
                if self._group.rank == 0:
                    self._head = Head(engine, name, operator.index(keep), self._live, extras or {})
                self._publish(_checked(version), stream)
        except BaseException:
            self.close()
            raise
        engine._adopt(self)

    @property
    def ticket(self) -> Ticket:
        """The same on every rank."""
        self._engine._require_not_inherited()
        return self._ticket

    @property
    def url(self) -> str | None:
        """``ferry://host:port/name``, if it has a name."""
        return self._url

    @property
    def version(self) -> int:
        """The number of the last version that was published."""
        return self._version

    @property
    def closed(self) -> bool:
        return self._closed or self._engine.closed

    @contextlib.contextmanager
    def update(self, version: int | None = None, *, stream: object = None) -> Iterator[None]:
        """Publish the source on leaving this block, unless the block raises.

        Without snapshots, nothing can be fetched from entering until a version is published.
        Leaving waits for the work queued on the stream of tensors that are on a device.
        """
        self._engine._require_not_inherited()
        if self._updater == threading.get_ident():
            raise InvalidArgumentError("update() cannot be nested, and publishes by itself")
        with self._lock, self._group.call(Waiter()):
            if self.closed:
                raise ClosedError("the share is closed")
            version = _checked(version)
            if version is not None and version <= self._version:
                raise InvalidArgumentError(
                    f"version {version} cannot follow version {self._version}: numbers must rise"
                )
            self._updater = threading.get_ident()
            try:
                if self._live:
                    self._withdraw()
                yield
                if not self.closed:
                    self._publish(version, stream)
            finally:
                self._updater = None
                if self.closed:
                    self.close()

    def publish(self, version: int | None = None, *, stream: object = None) -> int:
        """Publish the source as it is now, and return the version's number."""
        with self.update(version, stream=stream):
            pass
        return self._version

    def readers(self) -> list[ReaderStatus]:
        """The connected subscriptions, and the fetches that are running."""
        self._engine._require_not_inherited()
        if self.closed:
            raise ClosedError("the share is closed")
        if self._head:
            notes = self._head.notes()
        else:
            with Board(self._engine, self._ticket, self._engine._timeout) as board:
                notes = decode_notes(board.notes(Waiter()))
        return [ReaderStatus(note.peer, note.version, note.fetching) for note in notes]

    def close(self) -> None:
        """Make the ticket stale, and let go of the source and the snapshots."""
        self._closed = True
        for part in (self._head, self._store, self._group):
            if part:
                part.close()
        self._source = None
        self._reader.let_go()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"at version {self._version}"
        return f"<Share {state}{f', {self._url}' if self._url else ''}>"

    def _withdraw(self) -> None:
        if self._head:
            self._head.withdraw()
        self._store.keep_only(())

    def _publish(self, version: int | None, stream: object) -> None:
        # After a failure nobody can tell what rank 0 has heard, so the layout is sent again.
        known, self._layout = self._layout, None
        reading = self._reader.read(self._source() if self._is_function else self._source, stream)
        if self._is_function:
            self._reader.let_go()
        manifest: Any = None
        if reading.layout is not known:
            self._described = describe(reading.layout, self._floats)
            manifest = (
                self._described.manifest if self._head else self._described.manifest.to_json()
            )

        contribution = [version, manifest, reading.skeleton.values()]
        prepared = self._group.agree(contribution, lambda each: self._leader.prepare(each))
        self._store.keep_only(prepared["held"])
        if prepared["stored"]:
            lists, indices = prepared["stored"]
            self._store.arrange(reading.layout, self._described, lists[indices[self._group.rank]])
        region = self._store.add(prepared["number"], reading, stream)

        contribution = [str(region.ticket), self._store.leasable]
        published = self._group.agree(contribution, lambda each: self._leader.publish(each))
        self._version: int = prepared["number"]
        self._ticket = Ticket.parse(published["ticket"])
        self._url: str | None = published["url"]
        self._layout = reading.layout
        self._store.keep_only(published["held"])

    @property
    def _leader(self) -> Head:
        assert self._head is not None
        return self._head


def _checked(version: int | None) -> int | None:
    if version is not None and operator.index(version) < 0:
        raise InvalidArgumentError(f"a version's number is 0 or more, not {version}")
    return None if version is None else operator.index(version)


def _store_for(engine: CoreEngine, snapshot: bool, dtype: object, device: object) -> Store:
    if snapshot:
        return Snapshots(engine, devices.checked_name("cpu" if device is None else device))
    if dtype is not None or device is not None:
        raise InvalidArgumentError("dtype and device are those of snapshots: omit snapshot=False")
    return LiveTensors(engine)

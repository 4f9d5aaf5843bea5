"""What an agent does, behind NIXL's names for it."""

import collections
import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

import tensorferry as ferry
from tensorferry._engine import key_file, settings
from tensorferry._engine.address import Address
from tensorferry.compat._interfaces import get_address
from tensorferry.compat._notifications import Inbox, messages_for
from tensorferry.compat.nixl._descriptors import nixl_mem_t
from tensorferry.compat.nixl._errors import (
    nixlBackendError,
    nixlInvalidParamError,
    nixlNotFoundError,
    translated,
)
from tensorferry.compat.nixl._memory import Registrations
from tensorferry.compat.nixl._registry import Coverage, Key, Metadata, Peer
from tensorferry.compat.nixl._requests import Rows, Side, nixl_xfer_handle

_PARTING_SECONDS = 2.0

_Notices = dict[str, collections.deque[ferry.Transfer[None]]]


class Agent:
    """Any thread may use it. No method waits for a peer."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._engine: ferry.Engine | None = None
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._own = Registrations()
        self._peers: dict[str, Peer] = {}
        self._own_peer_knows: Coverage | None = None
        self._posted: set[nixl_xfer_handle] = set()
        self._prune_at = 16
        self._notices: _Notices = {}

    def start_engine(self) -> None:
        with self._using():
            host = os.environ.get("TENSORFERRY_HOST") or get_address()
            # Clients hand metadata to whoever asks, so its tickets alone must let nobody in.
            keyless = settings.choose_security(None).name == "none"
            key = settings.choose_key(None) or (None if keyless else key_file.read_or_make())
            engine = ferry.Engine(str(Address.parse(host, default_port=0)), key=key)
            weakref.finalize(self, _close, engine, self._notices)
            self._engine, self._inbox = engine, Inbox(engine)
            self._peers[self.name] = Peer(engine, self.name, engine.ticket)

    def register(self, keys: Sequence[Key], served: bool) -> None:
        with self._using():
            self._own.add(keys, self._engine if served else None)

    def deregister(self, keys: Sequence[Key]) -> None:
        """Returns once neither a peer nor a request of this agent touches the memory."""
        with self._using():
            self._own.remove(keys)
            self._prune()
            for request in self._posted:
                try:
                    self._require(request._local)
                    if request._remote.kind is nixl_mem_t.FILE_SEG:
                        self._require(request._remote)
                except nixlNotFoundError:
                    request._cancel()

    def metadata(self, keys: Sequence[Key] | None = None) -> Metadata:
        with self._using():
            if self._engine is None:
                raise nixlInvalidParamError('only an agent with the back end "UCX" has metadata')
            return Metadata(self.name, self._engine.ticket, *self._own.entries(keys))

    def add_peer(self, metadata: Metadata) -> None:
        with self._using():
            if self._engine is None or metadata.name == self.name:
                raise nixlInvalidParamError(
                    'adding an agent takes the back end "UCX", and a name other than its own'
                )
            peer = self._peers.get(metadata.name)
            if peer is None or peer.ticket != metadata.ticket:
                peer = Peer(self._engine, metadata.name, metadata.ticket)
            peer.merge(metadata)
            self._peers[metadata.name] = peer

    def remove_peer(self, name: str) -> None:
        """What is under way goes on."""
        with self._using():
            if name != self.name:
                self._peers.pop(name, None)
                for notice in self._notices.pop(name, ()):
                    _dismiss_if_done(notice)

    def side(self, name: str | None, kind: nixl_mem_t, rows: Rows) -> Side:
        """Check that they are registered at the agent of that name, or with None at this one."""
        with self._using():
            is_own = name is None or (name == self.name and kind is nixl_mem_t.FILE_SEG)
            side = Side(name, None if is_own else self.peer(name or "").ticket, kind, rows)
            self._require(side)
            return side

    def request(
        self, writes: bool, local: Side, remote: Side, notification: bytes, backend: str
    ) -> nixl_xfer_handle:
        if local.agent_name is not None or remote.agent_name is None:
            raise nixlInvalidParamError("a request takes a local list and then a remote one")
        if local.kind is nixl_mem_t.FILE_SEG:
            raise nixlInvalidParamError("a file can only be the remote side of a request")
        start = functools.partial(self._start, writes)
        return nixl_xfer_handle(backend, local, remote, notification, start)

    def notify(self, name: str, payload: bytes) -> None:
        """Since it does not wait, it raises the failure of an earlier one to the same agent."""
        with self._using():
            space = self.peer(name).space
            notices = self._notices.setdefault(name, collections.deque())
            notices.extend(map(space.start_notify, messages_for(self.name, payload)))
            failures = []
            while notices and notices[0].done():
                failures.append(_dismiss_if_done(notices.popleft()))
            for failure in filter(None, failures):
                raise failure

    def take_notifications(self) -> list[tuple[str, bytes]]:
        try:
            return self._inbox.take() if self._engine else []
        except ferry.FerryError as error:
            raise translated(error) from error

    def peer(self, name: str) -> Peer:
        with self._using():
            if (peer := self._peers.get(name)) is None:
                raise nixlNotFoundError(f"the metadata of the agent {name!r} has not been added")
            if name == self.name and self._own_peer_knows is not self._own.coverage:
                peer.merge(self.metadata())
                self._own_peer_knows = self._own.coverage
            return peer

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        if os.getpid() != self._pid:  # First, since a fork may leave the lock held.
            raise nixlBackendError("this agent was inherited through fork: make a new one")
        with self._lock:
            try:
                yield
            except ferry.FerryError as error:
                raise translated(error) from error

    def _require(self, side: Side) -> Peer | None:
        """Check a side again, unless nothing has changed since it was last checked."""
        peer = self.peer(side.agent_name or "") if side.ticket else None
        if peer and peer.ticket != side.ticket:
            raise nixlNotFoundError(f"another agent has taken the name {peer.name!r}")
        coverage = peer.coverage if peer else self._own.coverage
        if side.checked_by is not coverage:
            coverage.require(side.kind, side.rows, side.agent_name or self.name)
            side.checked_by = coverage
        return peer

    def _start(self, writes: bool, request: nixl_xfer_handle) -> None:
        local, remote = request._local.rows, request._remote.rows
        with self._using():
            self._require(request._local)
            peer = self._require(request._remote)
            if len(self._posted) >= self._prune_at:
                self._prune()
            if peer is None and request._notification:
                raise nixlBackendError("a transfer to or from a file carries no notification")
            if peer is None:
                transfers = self._own.start_on_files(writes, local, remote)
            else:
                payload = request._notification
                *pieces, last = messages_for(self.name, payload) if payload else [None]
                start = peer.space.start_write if writes else peer.space.start_read
                transfers = [peer.space.start_notify(piece) for piece in pieces if piece]
                transfers.append(start(local[:, 0], remote[:, 0], local[:, 1], notify=last))
            # Set under the lock, so that `deregister` finds every transfer that has started.
            request._transfers = transfers
            self._posted.add(request)

    def _prune(self) -> None:
        self._posted = {request for request in self._posted if request._running()}
        self._prune_at = 2 * len(self._posted) + 16


def _dismiss_if_done(notice: ferry.Transfer[None]) -> ferry.FerryError | None:
    try:
        if notice.done():
            notice.wait()
    except ferry.FerryError as error:
        return error
    return None


def _close(engine: ferry.Engine, notices: _Notices) -> None:
    """A program may end right after its last notification, so those get a moment to arrive."""
    deadline = time.monotonic() + _PARTING_SECONDS
    for notice in [each for queue in notices.values() for each in queue]:
        with contextlib.suppress(ferry.FerryError):
            notice.wait(max(deadline - time.monotonic(), 0))
    engine.abort()

"""What an agent does, behind NIXL's names for it."""

import collections
import contextlib
import dataclasses
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

import tensorferry as ferry
from tensorferry import _rdma
from tensorferry._engine import key_file, settings
from tensorferry._engine.address import Address
from tensorferry.compat._interfaces import get_address
from tensorferry.compat._notifications import Inbox, messages_for
from tensorferry.compat._rdma import transports_with_rdma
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


class _InheritedLock(contextlib.AbstractContextManager[None]):
    """Takes the place of an agent's lock in a forked child, where the real one may stay held."""

    def __enter__(self) -> None:
        raise nixlBackendError("this agent was inherited through fork: make a new one")

    def __exit__(self, *exception: object) -> None: ...


class Agent:
    """Any thread may use it. No method waits for a peer."""

    def __init__(self, name: str, timed: bool) -> None:
        self.name, self.timed = name, timed
        self._engine: ferry.Engine | None = None
        self._lock: contextlib.AbstractContextManager[object] = threading.RLock()
        self._state = object()  # It is another object after each change of registrations or peers.
        self._own = Registrations()
        self._peers: dict[str, Peer] = {}
        self._own_peer_knows: Coverage | None = None
        self._posted: set[nixl_xfer_handle] = set()
        self._prune_at = 16
        self._notices: _Notices = {}
        _agents.add(self)

    def start_engine(self, device_list: str) -> ferry.Engine:
        with self._using():
            host = os.environ.get("TENSORFERRY_HOST") or get_address()
            # Clients hand metadata to whoever asks, so its tickets alone must let nobody in.
            keyless = settings.choose_security(None).name == "none"
            key = settings.choose_key(None) or (None if keyless else key_file.read_or_make())
            ports = _rdma_ports(device_list or os.environ.get("UCX_NET_DEVICES", ""))
            engine = ferry.Engine(
                str(Address.parse(host, default_port=0)),
                transports=transports_with_rdma() if ports else None,
                key=key,
                rdma_devices=ports or None,
            )
            weakref.finalize(self, _close, engine, self._notices)
            self._engine, self._inbox = engine, Inbox(engine)
            self._peers[self.name] = Peer(engine, self.name, engine.ticket)
            return engine

    def register(self, keys: Sequence[Key], labels: Sequence[bytes], served: bool) -> None:
        with self._changing():
            self._own.add(keys, labels, self._engine if served else None)

    def deregister(self, keys: Sequence[Key]) -> None:
        """Returns once neither a peer nor a request of this agent touches the memory."""
        with self._changing():
            self._own.remove(keys)
            self._prune()
            for request in self._posted:
                try:
                    self._check(request, remote_too=request._remote.space is None)
                except nixlNotFoundError:
                    request._cancel()

    def metadata(self, keys: Sequence[Key] | None = None) -> Metadata:
        with self._using():
            if self._engine is None:
                raise nixlInvalidParamError('only an agent with the back end "UCX" has metadata')
            return Metadata(self.name, self._engine.ticket, *self._own.entries(keys))

    def add_peer(self, metadata: Metadata) -> None:
        with self._changing():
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
        with self._changing():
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

    def post(self, request: nixl_xfer_handle, notification: bytes | None) -> str:
        """Start it, and return its state."""
        with self._lock:
            if request._transfers is not None or request._released:
                request._prepare_to_post_again()
            if notification:
                request._notification = notification
            if self.timed:
                request._started = time.monotonic()
            try:
                if not request._local.checked_in is request._remote.checked_in is self._state:
                    self._check(request, remote_too=True)
                space = request._remote.space
                if space is None or request._notification or not space._try_read(request._batch):
                    self._start(request)
                else:
                    request._transfers = ()
            except ferry.FerryError as error:
                raise translated(error) from error
            if self.timed:
                request._posted = time.monotonic()
        return request._state() if request._transfers else "DONE"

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
        with self._lock:
            try:
                yield
            except ferry.FerryError as error:
                raise translated(error) from error

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._using():
            self._state = object()
            yield

    def _require(self, side: Side) -> None:
        """Check a side again, unless its agent's registrations are as they were."""
        peer = self.peer(side.agent_name or "") if side.ticket else None
        if peer and peer.ticket != side.ticket:
            raise nixlNotFoundError(f"another agent has taken the name {peer.name!r}")
        coverage = peer.coverage if peer else self._own.coverage
        if side.checked_by is not coverage:
            coverage.require(side.kind, side.rows, side.agent_name or self.name)
        side.space = peer.space if peer else None
        side.checked_in, side.checked_by = self._state, coverage

    def _check(self, request: nixl_xfer_handle, remote_too: bool) -> None:
        def check() -> None:
            self._require(request._local)
            if remote_too:
                self._require(request._remote)

        try:
            check()
        except nixlNotFoundError:
            # What has gone may be a part of a prepared list that this request does not use.
            request._local, request._remote = (
                dataclasses.replace(side, rows=rows, checked_in=None, checked_by=None)
                for side, rows in zip(
                    (request._local, request._remote), request._rows(), strict=True
                )
            )
            check()

    def _start(self, request: nixl_xfer_handle) -> None:
        """It runs under the lock, so that `deregister` finds every transfer that has started."""
        space, payload = request._remote.space, request._notification
        if space is None and payload:
            raise nixlBackendError("a transfer to or from a file carries no notification")
        if space is None:
            request._transfers = self._own.start_on_files(request._batch.writes, *request._rows())
        elif payload:
            *pieces, last = messages_for(self.name, payload)
            request._transfers = [
                *map(space.start_notify, pieces),
                space._start(request._batch, last, None),
            ]
        else:
            request._transfers = [space._start(request._batch, None, None)]
        if len(self._posted) >= self._prune_at:
            self._prune()
        self._posted.add(request)

    def _prune(self) -> None:
        self._posted = {request for request in self._posted if request._running()}
        self._prune_at = 2 * len(self._posted) + 16


_agents: weakref.WeakSet[Agent] = weakref.WeakSet()


def _disown_agents() -> None:
    for agent in _agents:
        agent._lock = _InheritedLock()


os.register_at_fork(after_in_child=_disown_agents)


def _rdma_ports(selection: str) -> list[str]:
    """The usable ones among UCX's list of devices or ports, which "^" turns into an exclusion."""
    names = set(selection.removeprefix("^").replace(",", " ").split()) - {"all"}
    excludes = selection.startswith("^") or not names
    return [
        port for port in _rdma.devices() if names.isdisjoint({port, port.split(":")[0]}) == excludes
    ]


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

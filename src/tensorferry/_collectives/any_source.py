"""Receives from whichever rank sends first.

Such a receive claims a message on every channel, keeps one and puts the others back. Later receives
with its tag queue behind it until then, so that each rank's messages are received in order.
"""

import collections
import concurrent.futures
import math
import select
import threading

from tensorferry import _native
from tensorferry._buffers import view_of
from tensorferry._collectives.mesh import GREETING, Mesh
from tensorferry._collectives.pairs import Delivery, require_peer
from tensorferry._errors import (
    FerryError,
    InvalidArgumentError,
    PeerClosedError,
    TransferTimeoutError,
)
from tensorferry._messaging.steps import START
from tensorferry._messaging.tags import key_of

_CANCEL_CHECK_MILLISECONDS = 50


class QueuedReceive:
    """A receive that is posted once its turn has come and its source is known."""

    receives = True

    def __init__(self, mesh: Mesh, peer: int | None, tensor: object, tag: int) -> None:
        self._mesh, self._peer, self._tag = mesh, peer, tag
        self._view = view_of(tensor)
        self._posted: concurrent.futures.Future[Delivery] = concurrent.futures.Future()

    @property
    def peer(self) -> int:
        """The source. Waits for a message to be matched."""
        return self._delivery(None).peer

    def done(self) -> bool:
        posted = self._posted
        return posted.done() and (
            posted.cancelled() or posted.exception() is not None or posted.result().done()
        )

    def wait(self, timeout: float | None = None) -> None:
        """Cancels it if ``timeout``, or else the group's, runs out."""
        self._delivery(timeout).wait(timeout)

    def post(self) -> None:
        """Returns once later receives can no longer take this one's message."""
        claims: dict[int, _native.PendingMessageOp] = {}
        try:
            peer = self._first_sender(claims) if self._peer is None else self._peer
            if peer is not None and self._posted.set_running_or_notify_cancel():
                claim = claims.get(peer)
                self._posted.set_result(
                    Delivery(self._mesh, peer, self._view, self._tag, receives=True, claim=claim)
                )
        except Exception as error:
            if self._posted.running() or self._posted.set_running_or_notify_cancel():
                self._posted.set_exception(error)
        finally:
            del self._view
            for claim in claims.values():
                claim.undo(None)

    def _delivery(self, timeout: float | None) -> Delivery:
        limit = self._mesh.timeout if timeout is None else timeout
        try:
            if not self._posted.cancelled():
                concurrent.futures.wait([self._posted], min(limit, threading.TIMEOUT_MAX))
        finally:
            cancelled = self._posted.cancel()
        if cancelled:
            raise TransferTimeoutError(
                f"recv on rank {self._mesh.rank} failed: no message matched it in {limit:g} s"
            )
        return self._posted.result()

    def _first_sender(self, claims: dict[int, _native.PendingMessageOp]) -> int | None:
        """Fills ``claims``, and returns None if the receive is cancelled first."""
        waker, poller = _native.Waker(), select.poll()
        poller.register(waker.fileno(), select.POLLIN)
        for peer in self._mesh.peers:
            try:
                channel = self._mesh.channels[peer]._native
                claims[peer] = channel.claim(*key_of(self._tag), math.inf, START)
            except FerryError as error:
                raise self._mesh.blame(peer, "recv", error) from None
            waker.watch(claims[peer], peer)
        closed = 0
        while not self._posted.cancelled():
            poller.poll(_CANCEL_CHECK_MILLISECONDS)
            failure = None
            for peer in waker.take():
                try:
                    claims[peer].wait(None)
                    return peer
                except FerryError as error:
                    # A rank that has left in good order does not keep the others from sending.
                    closed += 1
                    if not isinstance(error, PeerClosedError) or closed == len(claims):
                        failure = failure or self._mesh.blame(peer, "recv", error)
            if failure:
                raise failure
        return None


class ReceiveQueues:
    """Each tag with an unmatched receive from any rank has a queue, and a thread to serve it."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._lock = threading.Lock()
        self._queues: dict[int, collections.deque[QueuedReceive]] = {}

    def start(self, peer: int | None, tensor: object, tag: int) -> Delivery | QueuedReceive:
        mesh, tag = self._mesh, tag % GREETING
        if peer is not None and tag not in self._queues:
            return Delivery(mesh, peer, tensor, tag, receives=True)
        if peer is not None:
            require_peer(mesh, peer)
        elif not mesh.peers:
            raise InvalidArgumentError("a group of one rank has no peer to receive from")
        mesh.require(mesh.peers)
        receive = QueuedReceive(mesh, peer, tensor, tag)
        with self._lock:
            if tag not in self._queues:
                thread = threading.Thread(
                    target=self._serve, args=[tag], name="ferry-recv", daemon=True
                )
                thread.start()
                self._queues[tag] = collections.deque()
            self._queues[tag].append(receive)
        return receive

    def _serve(self, tag: int) -> None:
        while True:
            with self._lock:
                if not self._queues[tag]:
                    del self._queues[tag]
                    return
                receive = self._queues[tag].popleft()
            receive.post()

"""Sends and receives between two ranks. They match by tag, and pass collective calls by."""

import math

from tensorferry._buffers import view_of
from tensorferry._collectives.mesh import GREETING, Mesh
from tensorferry._collectives.rounds import header_for
from tensorferry._errors import (
    FerryError,
    InvalidArgumentError,
    OutOfRangeError,
    TransferTimeoutError,
)
from tensorferry._messaging.base import PendingMessage
from tensorferry._messaging.steps import START
from tensorferry._messaging.tags import label_of


class Delivery:
    """A send or a receive under way."""

    def __init__(self, mesh: Mesh, peer: int, tensor: object, tag: int, receives: bool) -> None:
        if peer == mesh.rank or not 0 <= peer < mesh.size:
            raise InvalidArgumentError(f"rank {mesh.rank} of {mesh.size} has no peer {peer}")
        self._mesh, self._peer = mesh, peer
        self._verb = "recv" if receives else "send"
        view = view_of(tensor)
        self._expected = header_for(
            "send", str(view.spec.dtype), f"{math.prod(view.shape)} elements"
        )
        self._header = bytearray(self._expected)
        self._nbytes = len(self._header) + view.spec.nbytes
        mesh.require([peer])
        channel, message, tag = mesh.channels[peer], [self._header, view], tag % GREETING
        try:
            if receives:
                # A message that is too long is dropped, so that its sender does not wait for ever.
                posted = channel._native.receive(
                    message, *label_of(tag), True, None, math.inf, START
                )
                self._post = PendingMessage(channel, posted)
            else:
                self._post = channel.start_send(message, tag, timeout=math.inf)
        except FerryError as error:
            raise mesh.blame(peer, self._verb, error) from None

    def done(self) -> bool:
        return self._post.done()

    def wait(self, timeout: float | None = None) -> None:
        """Cancels it if ``timeout``, or else the group's, runs out."""
        limit = self._mesh.timeout if timeout is None else timeout
        try:
            if not self._post._pending.ends_within(limit) and self._post.cancel():
                raise TransferTimeoutError(f"it did not take part in {limit:g} s")
            nbytes = self._post.wait()
        except OutOfRangeError:
            raise self._mismatch("a larger one") from None
        except FerryError as error:
            raise self._mesh.blame(self._peer, self._verb, error) from None
        if self._header != self._expected:
            raise self._mismatch(self._header.decode(errors="replace").rstrip())
        if nbytes != self._nbytes:
            raise self._mesh.wrong_size(self._peer, self._verb, nbytes, self._nbytes)

    def _mismatch(self, found: str) -> InvalidArgumentError:
        expected = self._expected.decode(errors="replace").rstrip()
        return InvalidArgumentError(
            f"the ranks disagree: rank {self._mesh.rank} expected {expected}, "
            f"and rank {self._peer} called {found}"
        )

"""Sends and receives between two ranks. They match by tag, and pass collective calls by."""

import math

from tensorferry import _native
from tensorferry._buffers import view_of
from tensorferry._collectives.mesh import GREETING, Mesh
from tensorferry._errors import (
    FerryError,
    InvalidArgumentError,
    OutOfRangeError,
    TransferTimeoutError,
)
from tensorferry._messaging.base import PendingMessage
from tensorferry._messaging.steps import EXACT_OR_DROP, START
from tensorferry._messaging.tags import key_of


def require_peer(mesh: Mesh, peer: int) -> None:
    if peer == mesh.rank or not 0 <= peer < mesh.size:
        raise InvalidArgumentError(f"rank {mesh.rank} of {mesh.size} has no peer {peer}")


class Delivery:
    """A send or a receive under way. A receive takes the message of ``claim``, if given one."""

    def __init__(
        self,
        mesh: Mesh,
        peer: int,
        tensor: object,
        tag: int,
        receives: bool,
        claim: _native.PendingMessageOp | None = None,
    ) -> None:
        require_peer(mesh, peer)
        self._mesh, self.peer, self.receives = mesh, peer, receives
        self._verb = "recv" if receives else "send"
        view = view_of(tensor)
        self._expected = view.spec
        mesh.require([peer])
        channel, tag = mesh.channels[peer], tag % GREETING
        try:
            if receives:
                # A message that does not fit is dropped, so that its sender does not wait for ever.
                posted = channel._native.receive(
                    view, *key_of(tag), EXACT_OR_DROP, claim, math.inf, START
                )
                self._post = PendingMessage(channel, posted)
            else:
                self._post = channel.start_send(view, tag, timeout=math.inf)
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
            self._post.wait()
        except OutOfRangeError as error:
            raise InvalidArgumentError(
                f"the ranks disagree: rank {self._mesh.rank} expected "
                f"{math.prod(self._expected.shape)} elements of {self._expected.dtype} "
                f"from rank {self.peer}, and {str(error).partition(' failed: ')[2]}"
            ) from None
        except FerryError as error:
            raise self._mesh.blame(self.peer, self._verb, error) from None

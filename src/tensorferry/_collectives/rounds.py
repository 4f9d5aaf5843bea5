"""The messages of one collective call: an opening between all ranks, and then its data.

Every rank sees every opening, so all reach the same verdict on whether their calls agree, before
any tensor has changed. Small payloads ride in the opening, and such a call takes one round.
"""

import contextlib
import functools
import hashlib
from collections.abc import Sequence

from tensorferry._buffers.spec import private_bytes
from tensorferry._collectives.mesh import DATA, OPENING, Mesh, Messages
from tensorferry._errors import FerryError, InvalidArgumentError

_HEADER_BYTES = 256
# With its header, an opening stays small enough to be sent before its receive is posted.
_MAX_INLINE_BYTES = (64 << 10) - _HEADER_BYTES
# Sending a whole tensor to every peer saves a round, which is worth about this much copying.
_INLINE_BYTES_FOR_ALL = 192 << 10
_MIN_INLINE_BYTES = 1 << 10

NOTHING = memoryview(b"")


@functools.lru_cache(maxsize=1024)
def header_for(verb: str, *details: object) -> bytes:
    """What must be equal on all ranks, as text for the error if it is not."""
    text = f"{verb}({', '.join(map(str, details))})".encode(errors="replace")
    if len(text) > _HEADER_BYTES:
        text = text[: _HEADER_BYTES - 36] + b"... " + hashlib.sha256(text).hexdigest()[:32].encode()
    return text.ljust(_HEADER_BYTES)


class Rounds:
    """One call at a time: ``begin``, ``open``, any transfers, and ``recover`` if it raises."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        share = _INLINE_BYTES_FOR_ALL // mesh.size
        self.inline_bytes = min(max(share, _MIN_INLINE_BYTES, 16 * mesh.size), _MAX_INLINE_BYTES)
        self._inboxes = [(peer, self._new_inbox()) for peer in mesh.peers]
        self.received = 0  # The payload bytes of the current call.
        self._verb = ""
        self._opened = False
        self._in_step = True

    def begin(self, verb: str) -> None:
        self._verb, self._opened, self._in_step = verb, False, True
        self.received = 0

    def open(
        self, header: bytes, payloads: Sequence[memoryview], expected: Sequence[int]
    ) -> list[memoryview]:
        """Send each rank its payload, and return theirs, which last until the next call.

        The header must imply the ``expected`` size of each.
        """
        self._opened, self._in_step = True, False
        sends = [(peer, [header, payloads[peer]]) for peer in self._mesh.peers]
        sizes = self._mesh.exchange(self._verb, OPENING, sends, self._inboxes)
        received = list(payloads)
        for (peer, inbox), size in zip(self._inboxes, sizes, strict=True):
            if size >= _HEADER_BYTES and inbox[:_HEADER_BYTES].tobytes() != header:
                theirs = inbox[:_HEADER_BYTES].tobytes().decode(errors="replace").rstrip()
                ours = header.decode(errors="replace").rstrip()
                raise self.disagreement(
                    f"rank {self._mesh.rank} called {ours}, and rank {peer} called {theirs}"
                )
            if size != _HEADER_BYTES + expected[peer]:
                raise self._mesh.wrong_size(peer, self._verb, size, _HEADER_BYTES + expected[peer])
            received[peer] = inbox[_HEADER_BYTES:size]
            self.received += expected[peer]
        return received

    def disagreement(self, cause: str) -> InvalidArgumentError:
        """Every rank raises it right after the opening, so the group stays usable."""
        self._in_step = True
        return InvalidArgumentError(f"the ranks disagree: {cause}")

    def transfer(self, sends: Messages, receives: Messages) -> None:
        """Exchange messages, which match in order between two ranks. Empty parts are skipped."""
        sends, receives = ([each for each in side if len(each[1])] for side in (sends, receives))
        if not (sends or receives):
            return
        sizes = self._mesh.exchange(self._verb, DATA, sends, receives)
        for (peer, room), size in zip(receives, sizes, strict=True):
            if size != len(room):
                raise self._mesh.wrong_size(peer, self._verb, size, len(room))
        self.received += sum(sizes)

    def recover(self, error: BaseException) -> None:
        """See to it that no other rank waits for the call that raised ``error``."""
        if not self._opened:
            self._refuse(error)
        elif not self._in_step:
            self._mesh.give_up(error)

    def _refuse(self, error: BaseException) -> None:
        """Take part in the opening without waiting: the others raise, and all stay in step."""
        header = header_for(self._verb, f"which raised {type(error).__name__}: {error}")
        for channel in self._mesh.channels.values():
            with contextlib.suppress(FerryError):
                channel.start_send(header, OPENING)
                channel.start_recv(self._new_inbox(), OPENING)

    def _new_inbox(self) -> memoryview:
        return private_bytes(_HEADER_BYTES + self.inline_bytes).data

"""What the asyncio and the blocking form of a channel have in common."""

import logging
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from tensorferry import _native
from tensorferry._buffers import on_stream
from tensorferry._engine.log import log_choice, logger
from tensorferry._engine.transfer import Handle
from tensorferry._errors import StaleTicketError, TransferCancelledError
from tensorferry._messaging.contents import Destination, Form, PackedMessage
from tensorferry._messaging.steps import FILL, START, Steps, outcome_of
from tensorferry._messaging.tags import MatchKey, Tag, key_of


class Opened(NamedTuple):
    native: _native.Channel
    passed_over: dict[str, str]  # The transports of faster kinds of connection.


class PendingMessage(Handle[int]):
    """What ``start_send`` and ``start_recv`` return. The buffer is in use until it is done.

    Dropping the handle leaves it running. Ctrl-C in ``wait`` cancels it, and so does cancelling a
    task that awaits it.
    """

    __slots__ = ("_channel", "_dst", "_returned")

    _pending: _native.PendingMessageOp

    def __init__(
        self, channel: "BaseChannel", posted: _native.PendingMessageOp, dst: object = None
    ) -> None:
        self._channel = channel  # A channel that nothing refers to closes itself.
        self._pending = posted
        self._dst = dst  # A receive's destination, until the user has seen the receive end.
        self._returned = False

    def done(self) -> bool:
        """Whether it has ended, in success or not."""
        if done := self._pending.done():
            self._dst = None
        return done

    def wait(self, timeout: float | None = None) -> int:
        """Return the size of the message in bytes, or raise what the blocking verb would.

        If ``timeout`` seconds pass first, raise ``TransferTimeoutError`` and leave it running.
        """
        self._pending.wait(timeout)
        self._dst = None
        if self._returned:
            raise TransferCancelledError(
                f"receive from {self._channel.peer} failed: its task was cancelled"
            )
        return self._pending.nbytes

    def cancel(self) -> bool:
        """End it, and return once nothing touches its buffer. False if it had already ended."""
        self._dst = None
        return self._pending.cancel()

    def close(self) -> None:
        # A task can be cancelled after its message has landed and before it has run again.
        if self._dst is not None:
            self._pending.undo(self._dst)
            self._returned = True
        self.cancel()

    def __await__(self) -> Generator[Any, None, int]:
        try:
            yield from outcome_of(self._pending).__await__()
        except GeneratorExit:
            raise
        except BaseException:
            self.close()
            raise
        return self.wait()


class BaseChannel:
    def __init__(self, engine: object, opened: Opened) -> None:
        self._engine = engine  # An engine that nothing refers to closes itself.
        self._native = opened.native
        self._opened = opened
        if logger.isEnabledFor(logging.INFO):
            log_choice(f"messages from {self.peer}", self.transport, self.passed_over)

    @property
    def peer(self) -> str:
        """The listener's address or, at the listener, the address of the peer's engine."""
        return self._native.peer

    @property
    def transport(self) -> str:
        """How large messages arrive: "mapped", "cma", "ring", "ucx" or "tcp".

        With "cma", those from ``engine.empty`` are mapped. With "mapped", others take the ring.
        """
        return str(self._native.path()[0])

    @property
    def encrypted(self) -> bool:
        """Whether its messages travel in TLS."""
        return self._native.encrypted

    @property
    def passed_over(self) -> dict[str, str]:
        """Each faster transport, with the reason why it is not used."""
        return self._opened.passed_over | dict(self._native.path()[1])

    @property
    def closed(self) -> bool:
        """Whether either end has closed it or the peer is lost. What has arrived may remain."""
        return self._native.closed

    def start_send(
        self, buffer: object, tag: Tag = 0, *, timeout: float | None = None, stream: object = None
    ) -> PendingMessage:
        """Like ``send``, in the background."""
        space, number = key_of(tag)
        buffer = on_stream(buffer, stream)
        return PendingMessage(
            self, self._native.send(buffer, space, number, Form.BUFFER, b"", timeout, START)
        )

    def start_recv(
        self, dst: object, tag: Tag = 0, *, timeout: float | None = None, stream: object = None
    ) -> PendingMessage:
        """Like ``recv``, in the background."""
        space, number = key_of(tag)
        posted = self._native.receive(
            on_stream(dst, stream), space, number, FILL, None, timeout, START
        )
        return PendingMessage(self, posted, dst)

    def probe(self, tag: Tag = 0) -> int | None:
        """The size in bytes of the next message with this tag, or None if there is none yet."""
        return self._native.probe(*key_of(tag))

    def abort(self) -> None:
        """Like ``close``, but the completed sends are delivered in the background."""
        self._native.dismiss_failures()
        self._native.begin_close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"to {self.peer} over {self.transport}"
        return f"<{type(self).__name__} {state}>"

    def _post(
        self,
        packed: PackedMessage,
        key: MatchKey,
        timeout: float | None,
        stream: object,
        completion: int,
    ) -> Any:
        buffers = on_stream(packed.buffers, stream)
        return self._native.send(buffers, *key, packed.form, packed.note, timeout, completion)

    def _receive_unknown(
        self,
        make_destination: Callable[[_native.PendingMessageOp, str], Destination],
        key: MatchKey,
        timeout: float | None,
        stream: object,
        completion: int,
    ) -> Steps[Any]:
        """Look at the next message, make room for it, and receive it. A failure consumes none."""
        while True:
            claim = self._native.claim(*key, timeout, completion)
            try:
                yield claim
                destination = make_destination(claim, self.peer)
                buffers = destination.buffers
                if not isinstance(buffers, _native.HeldBoxes):  # Those know their streams.
                    buffers = on_stream(buffers, stream, new=True)
                if destination.may_refuse:
                    finish = destination.result
                    return (
                        yield from self._receive_claimed(
                            claim, buffers, FILL, timeout, START, finish
                        )
                    )
                yield from self._receive_claimed(claim, buffers, FILL, timeout, completion)
            except StaleTicketError:  # The sender has withdrawn the message.
                continue
            except BaseException:
                claim.undo(None)
                raise
            return destination.result()

    def _receive_claimed(
        self,
        claim: _native.PendingMessageOp,
        buffers: object,
        mode: int,
        timeout: float | None,
        completion: int,
        finish: Callable[[], Any] = lambda: None,
    ) -> Steps[Any]:
        """With ``START``, the message goes back if ``finish`` raises."""
        posted = self._native.receive(buffers, 0, 0, mode, claim, timeout, completion)
        if type(posted) is int:
            return finish()
        try:
            yield posted
            return finish()
        except BaseException:
            posted.undo(buffers)
            raise

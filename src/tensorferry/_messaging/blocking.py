"""Channels for programs with no event loop."""

import functools
from collections.abc import Sequence
from typing import Any

from tensorferry import _native
from tensorferry._buffers import on_stream
from tensorferry._engine.closing import Closing
from tensorferry._messaging import contents
from tensorferry._messaging.base import BaseChannel
from tensorferry._messaging.steps import BLOCK, FILL, run_blocking
from tensorferry._messaging.tags import Tag, key_of


class BlockingChannel(BaseChannel, Closing):
    """A ``Channel`` whose verbs block. Any thread may use it, and every wait yields to Ctrl-C."""

    def send(
        self, buffer: object, tag: Tag = 0, *, timeout: float | None = None, stream: object = None
    ) -> None:
        space, number = key_of(tag)
        self._native.send(on_stream(buffer, stream), space, number, 0, b"", timeout, BLOCK)

    def recv(
        self, dst: object, tag: Tag = 0, *, timeout: float | None = None, stream: object = None
    ) -> int:
        space, number = key_of(tag)
        dst = on_stream(dst, stream)
        nbytes: int = self._native.receive(dst, space, number, FILL, None, timeout, BLOCK)
        return nbytes

    def exchange(
        self,
        src: object,
        dst: object,
        tag: Tag = 0,
        *,
        source: BaseChannel | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> int:
        """Send ``src`` while receiving ``dst``, from the channel ``source`` if one is given.

        Returns the bytes received. If either half fails, the other is cancelled, and no message is
        consumed.
        """
        space, number = key_of(tag)
        src, dst = on_stream(src, stream), on_stream(dst, stream)
        other = (source or self)._native
        return _native.exchange(self._native, src, other, dst, space, number, timeout)

    def send_many(
        self,
        buffers: Sequence[Any],
        tag: Tag = 0,
        *,
        timeout: float | None = None,
        stream: object = None,
    ) -> None:
        self._post(contents.pack_many(buffers), key_of(tag), timeout, stream, BLOCK)

    def recv_many(
        self, tag: Tag = 0, *, timeout: float | None = None, stream: object = None
    ) -> list[Any]:
        steps = self._receive_unknown(
            contents.destination_for_many, key_of(tag), timeout, stream, BLOCK
        )
        arrays: list[Any] = run_blocking(steps)
        return arrays

    def send_tree(
        self, tree: object, tag: Tag = 0, *, timeout: float | None = None, stream: object = None
    ) -> None:
        self._post(contents.pack_tree(tree), key_of(tag), timeout, stream, BLOCK)

    def recv_tree(
        self, tag: Tag = 0, *, into: Any = None, timeout: float | None = None, stream: object = None
    ) -> Any:
        make_destination = functools.partial(contents.destination_for_tree, into, stream)
        return run_blocking(
            self._receive_unknown(make_destination, key_of(tag), timeout, None, BLOCK)
        )

    def close(self) -> None:
        """Cancel what is pending, and return once the peer has every completed send.

        Raises if it cannot get them, or if a background send has failed and nobody has noticed.
        """
        self._close(strictly=False)

    def __exit__(self, *exception: object) -> None:
        self._close(strictly=True) if exception[0] is None else self.abort()

    def _close(self, strictly: bool) -> None:
        """``strictly`` also raises for a cancelled send whose handle could still report that."""
        if self._native.begin_close():
            self._native.ended().wait(None)
            self._native.raise_unseen(strictly)

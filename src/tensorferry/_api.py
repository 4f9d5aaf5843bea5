"""The public engine, which joins the layers."""

import functools
from collections.abc import Callable

from tensorferry._engine.engine import CoreEngine
from tensorferry._messaging.blocking import BlockingChannel
from tensorferry._messaging.channel import Channel
from tensorferry._messaging.listener import BlockingListener, Listener, serve
from tensorferry._messaging.manager import MAX_MESSAGE_BYTES, ChannelManager
from tensorferry._storage.file import File
from tensorferry._storage.paths import PathLike


class Engine(CoreEngine):
    """Serves this process's regions and opens those of others. Any thread may use it.

    Args:
        address: Where to listen, as ``host:port``. Port 0 takes a free one.
        transports: The only ones to use and to serve. Defaults to ``TENSORFERRY_TRANSPORTS``, or
            else all but "ucx".
        key: If set, only engines with the same key can connect. Defaults to ``TENSORFERRY_KEY``.
            Without either, a ticket needs no key, and all else takes that of the user's key file.
        security: "encrypt" has peers prove who they are, and encrypts tcp that leaves the host.
            "authenticate" leaves that tcp in the clear, and "none" also asks for no key. Defaults
            to ``TENSORFERRY_SECURITY``, or else "encrypt".
        timeout: How many seconds a transfer may go without progress.
        advertise: The ``host`` or ``host:port`` that tickets name, where peers cannot reach
            ``address`` itself. For a wildcard address it defaults to this host's name.
    """

    def open_file(self, path: PathLike, mode: str = "r", direct: bool | None = None) -> File:
        """Open a file to read ("r"), to read and write ("r+"), or emptied or new ("w").

        By default each request goes through the page cache or past it, whichever is faster.
        ``direct`` fixes the choice. True raises where the file system has no direct I/O.
        """
        return File._open(self, path, mode, direct)

    async def listen(
        self,
        handler: Callable[[Channel], object],
        address: str = "127.0.0.1:0",
        *,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> Listener:
        """Call ``handler``, which may be a coroutine function, with each peer's channel.

        A peer that sends a message of more than ``max_message_bytes`` loses its channel.
        """
        return serve(self, self._manager.listen(address, max_message_bytes), handler)

    async def connect(
        self,
        address: str,
        *,
        timeout: float | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> Channel:
        """Open a channel to a listener, on the fastest transport that works."""
        return Channel(self, await self._manager.connect(address, timeout, max_message_bytes))

    def listen_blocking(
        self, address: str = "127.0.0.1:0", *, max_message_bytes: int = MAX_MESSAGE_BYTES
    ) -> BlockingListener:
        """Like ``listen``, for programs with no event loop."""
        return BlockingListener(self, self._manager.listen(address, max_message_bytes))

    def connect_blocking(
        self,
        address: str,
        *,
        timeout: float | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> BlockingChannel:
        """Like ``connect``, for programs with no event loop."""
        opened = self._manager.connect_blocking(address, timeout, max_message_bytes)
        return BlockingChannel(self, opened)

    def _listen_with_secret(self, address: str, secret: bytes) -> BlockingListener:
        """A listener for the holders of a ``new_listener_secret()``, who need no common key."""
        return BlockingListener(
            self, self._manager.listen(address, MAX_MESSAGE_BYTES, secret=secret)
        )

    def _connect_with_secret(
        self, address: str, secret: bytes, timeout: float | None = None
    ) -> BlockingChannel:
        opened = self._manager.connect_blocking(address, timeout, MAX_MESSAGE_BYTES, secret)
        return BlockingChannel(self, opened)

    @functools.cached_property
    def _manager(self) -> ChannelManager:
        return ChannelManager(self)

"""The public engine, which joins the layers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.settings import checked_timeout
from tensorferry._engine.ticket import Ticket
from tensorferry._messaging.blocking import BlockingChannel
from tensorferry._messaging.channel import Channel
from tensorferry._messaging.listener import BlockingListener, Listener, serve
from tensorferry._messaging.manager import MAX_MESSAGE_BYTES, ChannelManager
from tensorferry._storage.file import File
from tensorferry._storage.paths import PathLike
from tensorferry._weights.client import Wish
from tensorferry._weights.fetching import Cache, Fetch
from tensorferry._weights.share import Share
from tensorferry._weights.subscription import Subscription


class Engine(CoreEngine):
    """Serves this process's regions and opens those of others. Any thread may use it.

    Args:
        address: Where to listen, as ``host:port``. Port 0 takes a free one.
        transports: The only ones to use and to serve. Defaults to ``TENSORFERRY_TRANSPORTS``, or
            else all but "rdma" and "ucx".
        key: If set, only engines with the same key can connect. Defaults to ``TENSORFERRY_KEY``.
            Without either, a ticket needs no key, and all else takes that of the user's key file.
        security: "encrypt" has peers prove who they are, and encrypts tcp that leaves the host.
            "authenticate" leaves that tcp in the clear, and "none" also asks for no key. Defaults
            to ``TENSORFERRY_SECURITY``, or else "encrypt".
        timeout: How many seconds a transfer may go without progress.
        advertise: The ``host`` or ``host:port`` that tickets name, where peers cannot reach
            ``address`` itself. For a wildcard address it defaults to this host's name. With
            a list, peers spread large transfers over all that work.
        rdma_devices: The devices or ports that "rdma" may use, such as "mlx5_0" or "mlx5_0:1".
            Defaults to ``TENSORFERRY_RDMA_DEVICES``, or else all.
    """

    def share(
        self,
        tree: object,
        *,
        name: str | None = None,
        group: Any = None,
        dtype: Any = None,
        version: int = 0,
        snapshot: bool = True,
        keep: int = 2,
        device: object = None,
        stream: object = None,
    ) -> Share:
        """Publish the first version of some weights, for ``fetch`` and ``subscribe``.

        Args:
            tree: Nested dicts, lists and tuples of tensors, DTensors, ``Slice`` objects and plain
                values; or a module, an optimizer or a function that returns a tree. It is read
                again for each version.
            name: Gives the share a URL.
            group: The ``torch.distributed`` group whose ranks make this call, and each later
                ``update`` and ``publish``, together.
            dtype: The type to which floats are cast in a snapshot.
            snapshot: False serves the tensors themselves, and makes no copy.
            keep: How many versions are held beside the one that is being written.
            device: Where snapshots lie. By default that is host memory.
        """
        return Share(
            self,
            tree,
            name=name,
            group=group,
            dtype=dtype,
            version=version,
            snapshot=snapshot,
            keep=keep,
            device=device,
            stream=stream,
        )

    def fetch(
        self,
        ticket: Ticket | str,
        *,
        into: Any = None,
        names: Iterable[str] | None = None,
        min_version: int = 0,
        version: int | None = None,
        cast: bool = False,
        atomic: bool = True,
        timeout: float | None = None,
        stream: object = None,
    ) -> Any:
        """Return one whole version of a share: the newest from ``min_version`` on, or ``version``.

        Args:
            ticket: The share's ticket or URL.
            into: A tree or a module, which is filled in place and returned. If the fetch raises, it
                is as it was.
            names: Picks tensors or whole subtrees by their dotted paths.
            cast: Whether to convert floats to the types that ``into`` has.
            atomic: False reads straight into ``into``, whose values are undefined after a failure.
        """
        wish = Wish.of(min_version, version)
        return self._fetch(ticket, into, names, wish, cast, timeout, stream).run(atomic)[0]

    def fetch_versioned(
        self,
        ticket: Ticket | str,
        *,
        into: Any = None,
        names: Iterable[str] | None = None,
        min_version: int = 0,
        version: int | None = None,
        cast: bool = False,
        atomic: bool = True,
        timeout: float | None = None,
        stream: object = None,
    ) -> tuple[Any, int]:
        """Like ``fetch``, and also return the version that arrived."""
        wish = Wish.of(min_version, version)
        return self._fetch(ticket, into, names, wish, cast, timeout, stream).run(atomic)

    async def fetch_async(
        self,
        ticket: Ticket | str,
        *,
        into: Any = None,
        names: Iterable[str] | None = None,
        min_version: int = 0,
        version: int | None = None,
        cast: bool = False,
        timeout: float | None = None,
        stream: object = None,
    ) -> Any:
        """Like ``fetch``, for asyncio. Cancelling it leaves ``into`` as it was."""
        wish = Wish.of(min_version, version)
        return (await self._fetch(ticket, into, names, wish, cast, timeout, stream).run_async())[0]

    def subscribe(
        self,
        ticket: Ticket | str,
        *,
        into: Any = None,
        names: Iterable[str] | None = None,
        cast: bool = False,
        group: Any = None,
        relay: bool = True,
    ) -> Subscription:
        """Prepare to keep ``into`` in step with a share. The first call that reads it connects.

        Args:
            ticket: The share's ticket or URL. With a URL, it carries on after a restart there.
            group: The ``torch.distributed`` group whose ranks make this call, and each later
                ``sync`` and ``prefetch``, together. They all get the same version, or all raise.
            relay: Whether to read from the share's other subscribers, and to serve them.
        """
        return Subscription(self, self._cache.manifests, ticket, into, names, cast, group, relay)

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

    def _fetch(
        self,
        ticket: Ticket | str,
        into: Any,
        names: Iterable[str] | None,
        wish: Wish,
        cast: bool,
        timeout: float | None,
        stream: object,
    ) -> Fetch:
        limit = checked_timeout(timeout, self._timeout)
        return Fetch(self, self._cache, ticket, into, names, wish, cast, limit, stream)

    @functools.cached_property
    def _cache(self) -> Cache:
        return Cache()

    @functools.cached_property
    def _manager(self) -> ChannelManager:
        return ChannelManager(self)

"""What the drop-in needs from whatever carries its messages.

A back end raises ``ucxx.exceptions``, or a ``FerryError``, which the drop-in translates. It gets
the user's ``tag`` and ``force_tag`` as they were given.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any, Protocol

from tensorferry._messaging.tags import Probed


class Connection(Protocol):
    """Closes, and delivers its completed sends, when the last reference to it goes."""

    @property
    def alive(self) -> bool: ...

    def send(self, buffer: Any, tag: Hashable, force_tag: bool) -> Awaitable[object]: ...

    def recv(self, buffer: Any, tag: Hashable, force_tag: bool) -> Awaitable[object]: ...

    def send_multi(
        self, buffers: Sequence[Any], tag: Hashable, force_tag: bool
    ) -> Awaitable[object]: ...

    def recv_multi(self, tag: Hashable, force_tag: bool) -> Awaitable[list[Any]]: ...

    def send_obj(self, buffer: Any, tag: Hashable) -> Awaitable[object]: ...

    def recv_obj(self, tag: Hashable, allocator: Callable[[int], Any]) -> Awaitable[Any]: ...

    def am_send(self, buffer: Any) -> Awaitable[object]: ...

    def am_recv(self) -> Awaitable[Any]: ...

    def probe(self, tag: Hashable, force_tag: bool, remove: bool) -> Probed | None: ...

    def recv_probed(self, buffer: Any, probed: Probed) -> Awaitable[object]: ...

    def close(self) -> Awaitable[object]:
        """Cancel what is pending, and end once the completed sends are delivered."""

    def abort(self) -> None:
        """Like ``close``, without waiting."""

    def when_closed(self, callback: Callable[[], None]) -> None:
        """Call it once, when either side has closed or the peer is lost."""


class Acceptor(Protocol):
    @property
    def ip(self) -> str: ...

    @property
    def port(self) -> int: ...

    @property
    def waiting(self) -> Callable[[], int]:
        """Counts the peers that ``on_connection`` has yet to be given, even after ``close``."""

    def close(self) -> None: ...


class Backend(Protocol):
    def listen(
        self,
        port: int,
        on_connection: Callable[[Connection], None],
        loop: asyncio.AbstractEventLoop,
        timeout: float,
    ) -> Acceptor:
        """Listen on every interface. ``on_connection`` runs in ``loop``, which may start later."""

    def connect(self, host: str, port: int, timeout: float) -> Awaitable[Connection]: ...

    def worker_address(self) -> bytes: ...

    def connect_to_worker(self, address: bytes, timeout: float) -> Awaitable[Connection]: ...

    def recv(self, buffer: Any, tag: int) -> Awaitable[object]:
        """Receive what any peer has sent to this process with ``force_tag``."""

    def transports(self) -> set[str]: ...

    def ucx_version(self) -> tuple[int, int, int]: ...

    def close(self) -> None: ...

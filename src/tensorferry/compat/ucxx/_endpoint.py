"""``ucxx``'s endpoint."""

import functools
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorferry._errors import FerryError
from tensorferry.compat.ucxx._backend import Connection
from tensorferry.compat.ucxx._context import Context
from tensorferry.compat.ucxx._errors import translated
from tensorferry.compat.ucxx._lib.arr import Array
from tensorferry.compat.ucxx._memory_order import in_memory_order
from tensorferry.compat.ucxx.exceptions import UCXCloseError, UCXError
from tensorferry.compat.ucxx.libucxx import TagProbeResult


class _Once:
    """A callback that can be replaced, and that does not keep its endpoint alive."""

    def __init__(self) -> None:
        self.callback: Callable[[], object] | None = None

    def __call__(self) -> None:
        callback, self.callback = self.callback, None
        if callback is not None:
            callback()


class _LowLevelEndpoint(NamedTuple):
    """Dask reads ``endpoint._ep.handle``, to name a connection."""

    handle: int


def memory_of(buffer: Any) -> Any:
    try:
        return in_memory_order(buffer.obj if type(buffer) is Array else buffer)
    except FerryError as error:
        raise translated(error) from error


class Endpoint:
    """One end of a connection. Closing or dropping it delivers its completed sends."""

    def __init__(self, connection: Connection, context: Context) -> None:
        self._connection = connection
        self._context = context
        self._ep = _LowLevelEndpoint(self.uid)
        self._aborted = False
        self._receives = 0
        self._last_receive: int | None = None
        self._on_close = _Once()
        context.users.add(self)

    @property
    def alive(self) -> bool:
        return not self._aborted and self._connection.alive

    @property
    def closed(self) -> bool:
        return not self.alive

    @property
    def uid(self) -> int:
        return id(self._connection)

    @property
    def ucp_worker(self) -> int:
        return id(self._context)

    ucp_endpoint = ucxx_endpoint = uid
    ucxx_worker = ucp_worker

    async def send(self, buffer: Any, tag: Hashable = None, force_tag: bool = False) -> None:
        try:
            await self._open().send(memory_of(buffer), tag, force_tag)
        except FerryError as error:
            raise translated(error) from error

    async def recv(self, buffer: Any, tag: Hashable = None, force_tag: bool = False) -> None:
        try:
            await self._open().recv(memory_of(buffer), tag, force_tag)
        except FerryError as error:
            raise translated(error) from error
        self._count_receives(1)

    async def send_multi(
        self, buffers: Sequence[Any], tag: Hashable = None, force_tag: bool = False
    ) -> None:
        if not isinstance(buffers, list | tuple):
            raise ValueError(f"`buffers` must be a list or a tuple, not {type(buffers).__name__}")
        await self._call(0, self._open().send_multi, list(map(memory_of, buffers)), tag, force_tag)

    async def recv_multi(self, tag: Hashable = None, force_tag: bool = False) -> Any:
        return await self._call(1, self._open().recv_multi, tag, force_tag)

    async def send_obj(self, obj: Any, tag: Hashable = None) -> None:
        await self._call(0, self._open().send_obj, memory_of(obj), tag)

    async def recv_obj(
        self, tag: Hashable = None, allocator: Callable[[int], Any] = bytearray
    ) -> Any:
        # ucxx counts the length and the bytes as a receive each.
        return await self._call(2, self._open().recv_obj, tag, allocator)

    async def am_send(self, buffer: Any) -> None:
        await self._call(0, self._open().am_send, memory_of(buffer))

    async def am_recv(self) -> Any:
        return await self._call(1, self._open().am_recv)

    def tag_probe(
        self, tag: Hashable = None, force_tag: bool = False, remove: bool = False
    ) -> TagProbeResult:
        try:
            return TagProbeResult(self._open().probe(tag, force_tag, remove))
        except FerryError as error:
            raise translated(error) from error

    async def recv_with_handle(self, buffer: Any, probe_result: TagProbeResult) -> None:
        if not probe_result.matched or probe_result.handle is None:
            raise ValueError("the probe must have matched a message, with remove=True")
        await self._call(1, self._open().recv_probed, memory_of(buffer), probe_result._probed)

    async def close(self, period: int = 10**10, max_attempts: int = 1) -> None:
        """Cancel what is pending, and return once the peer has every completed send."""
        if self._aborted:
            return
        self._aborted = True
        try:
            await self._call(0, self._connection.close)
        finally:
            self._end()

    def abort(self, period: int = 10**10, max_attempts: int = 1) -> None:
        """Like ``close``, without waiting."""
        self._aborted = True
        self._connection.abort()
        self._end()

    def close_after_n_recv(self, n: int, count_from_ep_creation: bool = False) -> None:
        if self._last_receive is not None:
            raise UCXError(
                f"close_after_n_recv has already been set to: {self._last_receive} (abs)"
            )
        last = n if count_from_ep_creation else n + self._receives
        if last < self._receives:
            raise UCXError(
                f"`n` cannot be less than current recv_count: {last} (abs) < {self._receives} (abs)"
            )
        self._last_receive = last
        self._count_receives(0)

    def set_close_callback(
        self,
        callback_func: Callable[..., object],
        cb_args: Sequence[Any] | None = None,
        cb_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Have it called once, when either end closes or the peer is lost."""
        if self.closed:
            raise RuntimeError("Endpoint is closing or has already closed.")
        self._on_close.callback = functools.partial(
            callback_func, *cb_args or (), **cb_kwargs or {}
        )
        self._connection.when_closed(self._on_close)

    def _open(self) -> Connection:
        if self._aborted:
            raise UCXCloseError("Endpoint closed")
        return self._connection

    async def _call(self, receives: int, verb: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        try:
            result = await verb(*args)
        except FerryError as error:
            raise translated(error) from error
        if receives:
            self._count_receives(receives)
        return result

    def _count_receives(self, count: int) -> None:
        self._receives += count
        if self._last_receive is not None and self._receives >= self._last_receive:
            self.abort()

    def _end(self) -> None:
        self._context.users.discard(self)
        self._on_close()

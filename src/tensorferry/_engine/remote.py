"""A peer's region, and the verbs that move its bytes."""

import functools
import logging
from typing import TYPE_CHECKING, Any, TypeVar, overload

from tensorferry import _native
from tensorferry._buffers import Spec, on_stream
from tensorferry._buffers.arrays import new_array
from tensorferry._engine import blocks, description
from tensorferry._engine.backlog import Backlog
from tensorferry._engine.blocks import Offsets
from tensorferry._engine.closing import ClosingWriter
from tensorferry._engine.deferred import DeferredCall, operation_of
from tensorferry._engine.log import log
from tensorferry._engine.peers import Lane
from tensorferry._engine.settings import checked_timeout
from tensorferry._engine.stats import code_of
from tensorferry._engine.ticket import Ticket
from tensorferry._engine.transfer import CompoundTransfer, Transfer
from tensorferry._errors import ClosedError, FerryError, InvalidArgumentError, LinkDownError

if TYPE_CHECKING:
    from tensorferry._engine.engine import CoreEngine

T = TypeVar("T")


class Remote(ClosingWriter):
    """What ``engine.open`` returns. Any thread may use it.

    In every verb, a list of buffers counts as one, laid end to end, and offsets are bytes in C
    order. ``notify`` is sent to the owner once the data has landed. ``timeout`` limits the time
    without progress. For device memory, the transfer starts after the work queued on ``stream``,
    by default the buffer's current one, and once it is done every stream sees its result.

    All arguments are checked before any byte moves. A transfer that fails later leaves its
    destination range undefined, and never touches its local buffer again. A ``start_`` verb never
    waits for the peer: if the connection has ended, a thread makes a new one.
    """

    def __init__(
        self, engine: "CoreEngine", ticket: Ticket, timeout: float | None, lane: Lane | None = None
    ) -> None:
        self._lane = lane
        self._engine = engine
        self._ticket = ticket
        self._closed = False
        self._native, self._reasons = engine._peers.open(ticket, timeout, lane)
        # After a lost connection, verbs keep meeting the broken one for as long as the backlog is
        # busy, and so none overtakes those that wait in it.
        self._in_use = self._native
        self._backlog = Backlog(engine._native)
        self._unfollowed: list[_native.CompoundOp] = []  # What its next notification comes after.

    @property
    def transport(self) -> str:
        """The transport of reads: "mapped", "cma", "ring", "ucx" or "tcp"."""
        return self._native.transport or self._reconnect("request", None).transport or ""

    @property
    def passed_over(self) -> dict[str, str]:
        """Each faster transport, with the reason why it is not used."""
        return self._reasons | self._native.passed_over

    @property
    def encrypted(self) -> bool:
        """Whether its bytes travel in TLS."""
        return self._native.encrypted

    @property
    def peer(self) -> str:
        return self._ticket.address

    @property
    def nbytes(self) -> int:
        return self._native.nbytes

    @property
    def writable(self) -> bool:
        return self._native.writable

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the registered array. A list of buffers counts as its bytes."""
        return self._contents.shape if isinstance(self._contents, Spec) else (self.nbytes,)

    @property
    def dtype(self) -> Any:
        spec = self._contents if isinstance(self._contents, Spec) else Spec((), "uint8", 1)
        return spec.native_dtype()

    @property
    def closed(self) -> bool:
        return self._closed or self._engine.closed

    @overload
    def read(
        self,
        dst: None = None,
        offset: int = 0,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Any: ...

    @overload
    def read(
        self,
        dst: T,
        offset: int = 0,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> T: ...

    def read(
        self,
        dst: Any = None,
        offset: int = 0,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Any:
        """Fill ``dst`` and return it. With none, return a new copy of what was registered."""
        if dst is None:
            dst = self._allocate(offset)
            to = on_stream(dst, stream, new=True)
        else:
            to = dst if stream is None else on_stream(dst, stream)
        # Spelled out, since going through `_call` would add a quarter to a small read's time.
        try:
            self._in_use.move(False, to, offset, notify, timeout, None)
        except LinkDownError:
            self._call("move", (False, to, offset, notify), timeout)
        return dst

    def write(
        self,
        src: object,
        offset: int = 0,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> None:
        """Return once all of ``src`` is in the owner's memory."""
        self._call("move", (True, on_stream(src, stream), offset, notify), timeout)

    def read_blocks(
        self,
        dst: T,
        local_offsets: Offsets,
        remote_offsets: Offsets,
        lengths: Offsets | int,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> T:
        """Read many ranges at once. They must not overlap in ``dst``."""
        batch = blocks.columns(local_offsets, remote_offsets, lengths)
        self._call("move_blocks", (False, on_stream(dst, stream), *batch, notify), timeout)
        return dst

    def write_blocks(
        self,
        src: object,
        local_offsets: Offsets,
        remote_offsets: Offsets,
        lengths: Offsets | int,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> None:
        """Write many ranges at once. They must not overlap in the region."""
        batch = blocks.columns(local_offsets, remote_offsets, lengths)
        self._call("move_blocks", (True, on_stream(src, stream), *batch, notify), timeout)

    def notify(self, payload: bytes, *, timeout: float | None = None) -> None:
        """Put up to 64 KiB in the owner's queue, after every transfer pending on this remote.

        If one of those fails, or a background write has failed and nobody has waited for it, this
        fails too and the owner gets nothing.
        """
        self._call("notify", (payload,), timeout)

    def start_read(
        self,
        dst: Any = None,
        offset: int = 0,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Transfer[Any]:
        if dst is None:
            dst = self._allocate(offset)
        return self._start("move", (False, on_stream(dst, stream), offset, notify), timeout, dst)

    def start_write(
        self,
        src: object,
        offset: int = 0,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Transfer[None]:
        return self._start("move", (True, on_stream(src, stream), offset, notify), timeout, None)

    def start_read_blocks(
        self,
        dst: T,
        local_offsets: Offsets,
        remote_offsets: Offsets,
        lengths: Offsets | int,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Transfer[T]:
        batch = blocks.columns(local_offsets, remote_offsets, lengths)
        arguments = (False, on_stream(dst, stream), *batch, notify)
        return self._start("move_blocks", arguments, timeout, dst)

    def start_write_blocks(
        self,
        src: object,
        local_offsets: Offsets,
        remote_offsets: Offsets,
        lengths: Offsets | int,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Transfer[None]:
        batch = blocks.columns(local_offsets, remote_offsets, lengths)
        arguments = (True, on_stream(src, stream), *batch, notify)
        return self._start("move_blocks", arguments, timeout, None)

    def start_notify(self, payload: bytes, *, timeout: float | None = None) -> Transfer[None]:
        return self._start("notify", (payload,), timeout, None)

    def close(self) -> None:
        """Cancel the pending transfers, and return once none touches its buffer.

        Raises the failure of a background write that nobody has waited for. A write that this
        cancels counts too, unless its handle is still there to say so.
        """
        self._closed = True
        self._backlog.close()
        self._native.close(False)

    def abort(self) -> None:
        """Like ``close``, but give up on the background writes, and raise nothing."""
        self._closed = True
        self._backlog.abort()
        self._native.close(True)

    def _finish_writes(self) -> None:
        self._backlog._finish_writes()
        self._native.finish_writes()

    def __repr__(self) -> str:
        return f"<Remote of region {self._ticket._region} at {self.peer}>"

    def _call(self, verb: str, arguments: tuple[Any, ...], timeout: float | None) -> None:
        try:
            getattr(self._in_use, verb)(*arguments, timeout, None)
        except LinkDownError:
            if self._backlog.busy:
                self._start(verb, arguments, timeout, None).wait()
            else:
                native = self._connected(operation_of(verb, arguments), timeout)
                getattr(native, verb)(*arguments, timeout, None)

    def _start(
        self, verb: str, arguments: tuple[Any, ...], timeout: float | None, result: T
    ) -> Transfer[T]:
        while True:
            try:
                return Transfer(
                    self, getattr(self._in_use, verb)(*arguments, timeout, self), result
                )
            except LinkDownError:
                pass
            with self._backlog.lock:
                self._require_open()
                if not (self._use_newest() and self._native.connected):
                    limit = checked_timeout(timeout, self._engine._timeout)
                    call = DeferredCall(verb, arguments, limit)
                    return CompoundTransfer(self, self._defer(call), result, call.nbytes)

    def _defer(self, call: DeferredCall) -> _native.CompoundOp:
        def run(own: _native.CompoundOp) -> None:
            native = self._connected(call.operation, call.timeout)
            call.wait_for_streams()
            # The native remote knows only those that have reached it.
            for each in earlier:
                if each.done():
                    each.wait(0)
            own.start_part(functools.partial(call.start, native, self))

        if not self._backlog.busy:
            self._unfollowed = []
        earlier = []
        if call.operation == "notify":
            earlier, self._unfollowed = [each for each in self._unfollowed if not each.done()], []
        writes = call.operation != "read"
        reports_to = self._native if writes else None
        operation = _native.CompoundOp(call.operation, self.peer, reports_to, call.notifies)
        self._backlog.add(operation, writes, run, call.timeout)
        self._unfollowed.append(operation.share())
        self._engine._adopt(self._backlog)
        return operation

    def _require_open(self) -> None:
        self._engine._require_open()
        if self._closed:
            raise ClosedError(f"the remote at {self.peer} is closed")

    def _use_newest(self) -> bool:
        """Let the verbs go straight to the newest connection, unless some wait in the backlog."""
        with self._backlog.lock:
            if not self._backlog.busy:
                self._in_use = self._native
            return not self._backlog.busy

    def _connected(self, operation: str, timeout: float | None) -> _native.Remote:
        self._require_open()
        if not self._native.connected:
            return self._reconnect(operation, timeout)
        self._use_newest()
        return self._native

    def _reconnect(self, operation: str, timeout: float | None) -> _native.Remote:
        self._engine._require_open()
        broken = self._native
        try:
            native, reasons = self._engine._peers.open(self._ticket, timeout, self._lane)
        except FerryError as error:
            self._engine._count((operation, broken.transport or "", self.peer), code_of(error))
            log(logging.WARNING, f"lost the peer {self.peer}: {error}")
            raise
        native.succeed(broken)
        if self._native is broken:  # Another thread may have been quicker.
            self._native, self._reasons = native, reasons
        if self._closed:
            self._native.close(False)
            self._require_open()
        self._use_newest()
        return self._native

    @functools.cached_property
    def _contents(self) -> Spec | list[Spec]:
        with description.decoding(self._native.description, self.peer) as fields:
            if "versions" in fields:
                raise InvalidArgumentError("this is the ticket of a share: use engine.fetch")
            specs = [Spec.from_json(spec) for spec in fields["arrays"]]
            if sum(spec.nbytes for spec in specs) != self.nbytes:
                raise ValueError("the arrays do not add up to the region")
            return specs if fields["list"] else specs[0]

    def _allocate(self, offset: int) -> Any:
        if offset != 0:
            raise InvalidArgumentError("a read at an offset needs a destination")
        if isinstance(self._contents, Spec):
            return new_array(self._contents)
        return [new_array(spec) for spec in self._contents]

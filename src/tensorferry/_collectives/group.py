"""The collective verbs, on tensors."""

import contextlib
import functools
import operator
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from tensorferry._collectives.algorithms import Algorithms
from tensorferry._collectives.any_source import QueuedReceive, ReceiveQueues
from tensorferry._collectives.mesh import Directory, Mesh
from tensorferry._collectives.operands import Operand, Parts, Slices
from tensorferry._collectives.pairs import Delivery
from tensorferry._collectives.rounds import NOTHING, header_for
from tensorferry._engine.stats import code_of
from tensorferry._errors import InvalidArgumentError
from tensorferry._native import Reduction

PerRank: TypeAlias = Sequence[Any] | Slices

P = ParamSpec("P")
G = TypeVar("G", bound="Group")
R = TypeVar("R")

_reduction = functools.lru_cache(maxsize=256)(Reduction)


def collective(method: Callable[Concatenate[G, P], R]) -> Callable[Concatenate[G, P], R]:
    @functools.wraps(method)
    def call(self: G, /, *args: P.args, **kwargs: P.kwargs) -> R:
        rounds = self._algorithms.rounds
        self._mesh.require(self._mesh.peers)  # First, since a fork may leave the lock held.
        with self._turn:
            rounds.begin(method.__name__)
            started, code = time.perf_counter(), 0
            try:
                return method(self, *args, **kwargs)
            except BaseException as error:
                code = code_of(error)
                rounds.recover(error)
                raise
            finally:
                self._mesh.count(
                    method.__name__, code, rounds.received, time.perf_counter() - started
                )

    return call


class Group:
    """One rank's end of a group. All ranks must make the same collective calls in the same order.

    If their calls differ, or one's arguments are invalid, all raise ``InvalidArgumentError``, no
    tensor changes and the group stays usable. Any other failure leaves the outputs undefined and
    breaks the group on every rank. ``timeout`` limits each wait for another rank.
    """

    def __init__(
        self, rank: int, size: int, directory: Directory, host: str, timeout: float
    ) -> None:
        self.rank, self.size = rank, size
        self._mesh = Mesh(rank, size, directory, host, timeout)
        self._algorithms = Algorithms(self._mesh)
        self._receives = ReceiveQueues(self._mesh)
        self._turn = threading.Lock()

    def set_timeout(self, seconds: float) -> None:
        """Waits that have begun keep the old limit."""
        self._mesh.timeout = seconds

    @contextlib.contextmanager
    def timing_out_after(self, seconds: float | None) -> Iterator[None]:
        """The collective calls in the block get this timeout, or the group's if it is None."""
        self._mesh.call_timeout = seconds
        try:
            yield
        finally:
            self._mesh.call_timeout = None

    def wait_for_everyone(self) -> None:
        self._mesh.require(self._mesh.peers)

    def require_usable(self) -> None:
        self._mesh.require_whole()

    def close(self) -> None:
        self._mesh.close()
        self._algorithms.free_scratch()

    @collective
    def barrier(self) -> None:
        self._algorithms.barrier(header_for("barrier"))

    @collective
    def allreduce(self, tensor: object, op: str = "sum") -> None:
        own = Operand(tensor, writes=True)
        header = header_for("allreduce", own.dtype, own.shape, op)
        self._algorithms.allreduce(header, own.memory, _reduction(own.dtype, op))
        own.store()

    @collective
    def reduce(self, tensor: object, root: int, op: str = "sum") -> None:
        """Only the root's tensor changes."""
        own = Operand(tensor, writes=self.rank == root)
        header = header_for("reduce", own.dtype, own.shape, op, self._named(root))
        self._algorithms.reduce(header, own.memory, _reduction(own.dtype, op), root)
        if self.rank == root:
            own.store()

    @collective
    def broadcast(self, tensor: object, root: int) -> None:
        own = Operand(tensor, reads=self.rank == root, writes=self.rank != root)
        header = header_for("broadcast", own.dtype, own.shape, self._named(root))
        self._algorithms.broadcast(header, own.memory, root)
        if self.rank != root:
            own.store()

    @collective
    def allgather(self, outputs: PerRank, tensor: object) -> None:
        own, parts = Operand(tensor), Parts(outputs, self.size, reads=False, writes=True)
        header = header_for("allgather", own.dtype, parts.shapes(own, self.rank))
        own.keep_clear_of(parts, self.rank, reads=True)
        self._algorithms.deliver(header, [own.memory] * self.size, parts.memory)
        parts.store()

    @collective
    def reducescatter(self, tensor: object, inputs: PerRank, op: str = "sum") -> None:
        own, parts = Operand(tensor, reads=False, writes=True), Parts(inputs, self.size)
        header = header_for("reducescatter", own.dtype, parts.shapes(own, self.rank), op)
        own.keep_clear_of(parts, self.rank, reads=False)
        self._algorithms.reducescatter(header, own.memory, parts.memory, _reduction(own.dtype, op))
        own.store()

    @collective
    def alltoall(self, outputs: PerRank, inputs: PerRank) -> None:
        targets = Parts(outputs, self.size, reads=False, writes=True)
        sources = Parts(inputs, self.size)
        if targets.dtype != sources.dtype:
            raise InvalidArgumentError(f"{sources.dtype} cannot be received as {targets.dtype}")
        outgoing = sources.memory
        if sources.overlaps(targets):
            outgoing = [memoryview(part.tobytes()) for part in outgoing]
        self._algorithms.alltoall(header_for("alltoall", sources.dtype), outgoing, targets.memory)
        targets.store()

    @collective
    def gather(self, outputs: PerRank, tensor: object, root: int) -> None:
        """``outputs`` counts on the root alone."""
        own = Operand(tensor)
        header = header_for("gather", own.dtype, own.shape, self._named(root))
        parts = None
        if self.rank == root:
            parts = self._each_like(own, Parts(outputs, self.size, reads=False, writes=True))
            own.keep_clear_of(parts, root, reads=True)
        incoming = parts.memory if parts else [NOTHING] * self.size
        self._algorithms.deliver(header, self._algorithms.only_for(root, own.memory), incoming)
        if parts:
            parts.store()

    @collective
    def scatter(self, tensor: object, inputs: PerRank, root: int) -> None:
        """``inputs`` counts on the root alone."""
        own = Operand(tensor, reads=False, writes=True)
        header = header_for("scatter", own.dtype, own.shape, self._named(root))
        outgoing = [NOTHING] * self.size
        if self.rank == root:
            parts = self._each_like(own, Parts(inputs, self.size))
            own.keep_clear_of(parts, root, reads=False)
            outgoing = parts.memory
        self._algorithms.deliver(header, outgoing, self._algorithms.only_for(root, own.memory))
        own.store()

    def start_send(self, tensor: object, peer: int, tag: int = 0) -> Delivery:
        return Delivery(self._mesh, peer, tensor, tag, receives=False)

    def start_recv(
        self, tensor: object, peer: int | None, tag: int = 0
    ) -> Delivery | QueuedReceive:
        """With None for ``peer``, it receives from any rank."""
        return self._receives.start(peer, tensor, tag)

    def send(self, tensor: object, peer: int) -> None:
        self.start_send(tensor, peer).wait()

    def recv(self, tensor: object, peer: int) -> None:
        self.start_recv(tensor, peer).wait()

    def _named(self, root: int) -> str:
        if not 0 <= operator.index(root) < self.size:
            raise InvalidArgumentError(f"there is no rank {root} in a group of {self.size}")
        return f"root {root:d}"

    def _each_like(self, own: Operand, parts: Parts) -> Parts:
        for rank in range(self.size):
            parts.shapes(own, rank)
        return parts

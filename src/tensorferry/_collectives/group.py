"""The collective verbs, on tensors."""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from tensorferry._buffers import dtypes
from tensorferry._collectives.algorithms import Algorithms
from tensorferry._collectives.any_source import QueuedReceive, ReceiveQueues
from tensorferry._collectives.mesh import Directory, Mesh
from tensorferry._collectives.operands import Operand, Parts, Slices
from tensorferry._collectives.pairs import Delivery
from tensorferry._collectives.rounds import NOTHING, fail, header_for
from tensorferry._errors import InvalidArgumentError
from tensorferry._native import Reduction

PerRank: TypeAlias = Sequence[Any] | Slices

P = ParamSpec("P")
G = TypeVar("G", bound="Group")
R = TypeVar("R")

_reduction = functools.lru_cache(maxsize=256)(Reduction)


@functools.lru_cache(maxsize=1024)
def _plan_allreduce(torch_dtype: Any, shape: Sequence[int], op: str) -> tuple[bytes, Reduction]:
    dtype = dtypes.name_of_torch(torch_dtype)
    return header_for("allreduce", dtype, tuple(shape), op), _reduction(dtype, op)


def collective(method: Callable[Concatenate[G, P], R]) -> Callable[Concatenate[G, P], R]:
    verb = method.__name__.lstrip("_")

    @functools.wraps(method)
    def call(self: G, /, *args: P.args, **kwargs: P.kwargs) -> R:
        mesh = self._mesh
        mesh.require(mesh.peers)  # First, since a fork may leave the lock held.
        with self._turn:
            mesh.rounds.begin(mesh.call_timeout or mesh.timeout)
            try:
                result = method(self, *args, **kwargs)
            except BaseException as error:
                fail(mesh, verb, error)
            mesh.rounds.count(mesh.series_of(verb), 0)
            return result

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

    def set_call_timeout(self, seconds: float | None) -> None:
        """It replaces the group's timeout in collective calls, until it is set to None."""
        self._mesh.call_timeout = seconds

    def wait_for_everyone(self) -> None:
        self._mesh.require(self._mesh.peers)

    def require_usable(self) -> None:
        self._mesh.require_whole()

    def close(self) -> None:
        self._mesh.close()

    @collective
    def barrier(self) -> None:
        self._algorithms.barrier(header_for("barrier"))

    def allreduce(self, tensor: object, op: str = "sum") -> None:
        """A dense torch tensor takes one native call, since Python would slow a small one."""
        mesh = self._mesh
        mesh.require(mesh.peers)
        timeout, series = mesh.call_timeout or mesh.timeout, mesh.series_of("allreduce")
        with self._turn:
            try:
                if mesh.rounds.allreduce_dense(tensor, op, _plan_allreduce, timeout, series):
                    return
            except BaseException as error:
                fail(mesh, "allreduce", error)
        self._allreduce(tensor, op)

    @collective
    def _allreduce(self, tensor: object, op: str) -> None:
        own = Operand(tensor, writes=True)
        header = header_for("allreduce", own.dtype, own.shape, op)
        self._mesh.rounds.allreduce(header, own.memory, _reduction(own.dtype, op))
        own.store()

    @collective
    def reduce(self, tensor: object, root: int, op: str = "sum") -> None:
        """Only the root's tensor changes."""
        own = Operand(tensor, writes=self.rank == root)
        header = header_for("reduce", own.dtype, own.shape, op, self._named(root))
        self._mesh.rounds.reduce(header, own.memory, _reduction(own.dtype, op), root)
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
        self._mesh.rounds.reduce_scatter(
            header, own.memory, parts.memory, _reduction(own.dtype, op)
        )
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

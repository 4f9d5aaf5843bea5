"""torch's names and options for the verbs of a group."""

import functools
from datetime import timedelta
from typing import Any, TypeAlias

import torch.distributed as dist

from tensorferry._buffers import devices, view_of
from tensorferry._collectives import Group, Slices
from tensorferry._errors import FerryError, InvalidArgumentError
from tensorferry.integrations.torch._rendezvous import StoreDirectory, listening_host
from tensorferry.integrations.torch._unseen import UnseenWork
from tensorferry.integrations.torch._work import CallQueue, PairWork, QueuedWork, Work

BACKEND = "ferry"

_OPERATIONS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}

Tensors: TypeAlias = list[Any]
# A verb of the group, and its arguments.
Call: TypeAlias = tuple[Any, ...]


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._name = self._description = ""
        host = listening_host(store, rank, size, timeout.total_seconds())
        self._group = Group(rank, size, StoreDirectory(store), host, timeout.total_seconds())
        self._calls = CallQueue(self._group.close)
        self._unseen = UnseenWork(self._group.require_usable)
        try:
            self._group.wait_for_everyone()
        except BaseException:
            self._group.close()
            raise

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        op = _operation(opts)
        if opts is not None and not opts.asyncOp:
            # Spelled out, since going through `_run` shows in a small call's time.
            self._calls.drain()
            try:
                for tensor in tensors:
                    self._group.allreduce(tensor, op)
            except FerryError:
                self._unseen.note_raised()
                raise
            return Work(tensors)
        return self._run(opts, tensors, [(self._group.allreduce, each, op) for each in tensors])

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        call = (self._group.reduce, _only(tensors), opts.rootRank, _operation(opts))
        return self._run(opts, tensors, [call])

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        return self._run(opts, tensors, [(self._group.broadcast, _only(tensors), opts.rootRank)])

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        parts = _only(outputs)
        return self._run(opts, parts, [(self._group.allgather, parts, _only(inputs))])

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._run(opts, outputs, [(self._group.allgather, Slices(o), i) for o, i in pairs])

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        call = (self._group.reducescatter, _only(outputs), _only(inputs), _operation(opts))
        return self._run(opts, outputs, [call])

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        verb, op = self._group.reducescatter, _operation(opts)
        pairs = zip(outputs, inputs, strict=True)
        return self._run(opts, outputs, [(verb, o, Slices(i), op) for o, i in pairs])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._run(opts, outputs, [(self._group.alltoall, outputs, inputs)])

    def all_to_all_single(
        self, output: Any, tensor: Any, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> Work:
        call = (self._group.alltoall, Slices(output, output_rows), Slices(tensor, input_rows))
        return self._run(opts, [output], [call])

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        parts = _only(outputs or [[]])
        return self._run(opts, parts, [(self._group.gather, parts, _only(inputs), opts.rootRank)])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        call = (self._group.scatter, _only(outputs), _only(inputs or [[]]), opts.rootRank)
        return self._run(opts, outputs, [call])

    def barrier(self, opts: Any = None) -> Work:
        return self._run(opts, [], [(self._group.barrier,), (self._unseen.raise_failure,)])

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        delivery = self._group.start_send(_only(tensors), peer, tag)
        return PairWork(tensors, self._unseen, delivery, peer)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        delivery = self._group.start_recv(_only(tensors), peer, tag)
        return PairWork(tensors, self._unseen, delivery, peer)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        raise InvalidArgumentError(f'the "{BACKEND}" backend needs the source of a receive')

    def shutdown(self) -> None:
        try:
            self._calls.drain()
            self._unseen.finish()
        finally:
            self._calls.stop()

    def abort(self) -> None:
        self._calls.stop()

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _run(self, opts: Any, results: Tensors, calls: list[Call]) -> Work:
        try:
            if opts is None or getattr(opts, "asyncOp", True):
                self._group.require_usable()
                calls = [tuple(map(_with_its_stream, call)) for call in calls]
                work = QueuedWork(results, self._unseen)
                return self._calls.start(work, functools.partial(_make, calls))
            self._calls.drain()
            _make(calls)
        except FerryError:
            self._unseen.note_raised()
            raise
        return Work(results)


def _make(calls: list[Call]) -> None:
    for verb, *arguments in calls:
        verb(*arguments)


def _with_its_stream(argument: Any) -> Any:
    """A device's current stream is the calling thread's, so it has to be noted there."""
    if isinstance(argument, list):
        return [_with_its_stream(each) for each in argument]
    if isinstance(argument, Slices):
        return Slices(_with_its_stream(argument.tensor), argument.rows)
    on_device = hasattr(argument, "device") and devices.is_real(str(argument.device))
    return view_of(argument) if on_device else argument


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgumentError(
            f"a call takes one tensor or list on each rank, not {len(items)}"
        )
    return items[0]


def _operation(opts: Any) -> str:
    return "sum" if opts is None else _OPERATIONS[opts.reduceOp.op.value]

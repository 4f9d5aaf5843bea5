"""torch's verbs on a group, each in the one form that torch's dispatcher gives it."""

import functools
from typing import Any, TypeAlias

from tensorferry import _native
from tensorferry._buffers import devices, mark_stream
from tensorferry._collectives import Group, Slices
from tensorferry._errors import FerryError, InvalidArgumentError
from tensorferry.integrations.torch import _composite
from tensorferry.integrations.torch._options import Options
from tensorferry.integrations.torch._rendezvous import StoreDirectory, listening_host
from tensorferry.integrations.torch._unseen import UnseenWork
from tensorferry.integrations.torch._work import CallQueue, PairWork, QueuedWork, Work

Tensors: TypeAlias = list[Any]
# A verb of the group, and its arguments.
Call: TypeAlias = tuple[Any, ...]


class Backend:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        host = listening_host(store, rank, size, timeout)
        self.group = Group(rank, size, StoreDirectory(store), host, timeout)
        self._calls = CallQueue(self.group.close)
        self._unseen = UnseenWork(self.group.require_usable)
        try:
            self.group.wait_for_everyone()
        except BaseException:
            self.group.close()
            raise

    def allreduce(self, options: Options, tensors: Tensors) -> Work:
        """Several tensors count as those of further ranks, and all get the one result."""
        if len(tensors) == 1 and not tensors[0].is_sparse:
            return self.allreduce_coalesced(options, tensors)
        own = _composite.combined(tensors, options.op)
        if own.is_sparse:
            sparse = functools.partial(_composite.allreduce_sparse, self.group, tensors, own)
            return self._run(options, tensors, [(sparse,)])
        calls = [(self.group.allreduce, own, options.op), (_composite.copy_to_each, tensors, own)]
        return self._run(options, tensors, calls)

    def allreduce_now(self, tensors: Tensors, op: str) -> Work:
        """A blocking ``allreduce`` of one dense tensor, with the group's timeout."""
        self._calls.drain()
        try:
            self.group.allreduce(tensors[0], op)
        except FerryError:
            self._unseen.note_raised()
            raise
        return Work(tensors)

    def allreduce_coalesced(self, options: Options, tensors: Tensors) -> Work:
        calls = [(self.group.allreduce, each, options.op) for each in tensors]
        return self._run(options, tensors, calls)

    def reduce(self, options: Options, tensors: Tensors) -> Work:
        call = (self.group.reduce, _only(tensors), options.root, options.op)
        return self._run(options, tensors, [call])

    def broadcast(self, options: Options, tensors: Tensors) -> Work:
        if not 0 <= options.root_tensor < len(tensors):
            raise InvalidArgumentError(f"the list has no tensor {options.root_tensor} to broadcast")
        others = list(tensors)
        own = others.pop(options.root_tensor)
        calls: list[Call] = [(self.group.broadcast, own, options.root)]
        if others:
            _composite.require_alike(tensors)
            calls.append((_composite.copy_to_each, others, own))
        return self._run(options, tensors, calls)

    def allgather(self, options: Options, outputs: list[Tensors], inputs: Tensors) -> Work:
        """Each list of outputs gets the inputs of rank 0, then those of rank 1, and so on."""
        _require_count(outputs, len(inputs), "lists of outputs")
        calls = [
            (self.group.allgather, parts[index :: len(inputs)], tensor)
            for parts in outputs
            for index, tensor in enumerate(inputs)
        ]
        return self._run(options, [each for parts in outputs for each in parts], calls)

    def allgather_coalesced(
        self, options: Options, outputs: list[Tensors], inputs: Tensors
    ) -> Work:
        """``outputs`` has a list for each rank."""
        _require_count(outputs, self.group.size, "lists of outputs")
        for parts in outputs:
            _require_count(parts, len(inputs), "outputs in each list")
        calls = [
            (self.group.allgather, parts, tensor)
            for tensor, *parts in zip(inputs, *outputs, strict=True)
        ]
        return self._run(options, [each for parts in outputs for each in parts], calls)

    def all_gather_single(self, options: Options, output: Any, tensor: Any) -> Work:
        return self.all_gather_single_coalesced(options, [output], [tensor])

    def all_gather_single_coalesced(
        self, options: Options, outputs: Tensors, inputs: Tensors
    ) -> Work:
        _require_count(outputs, len(inputs), "outputs")
        pairs = zip(outputs, inputs, strict=True)
        return self._run(options, outputs, [(self.group.allgather, Slices(o), i) for o, i in pairs])

    def reduce_scatter(self, options: Options, outputs: Tensors, inputs: list[Tensors]) -> Work:
        call = (self.group.reducescatter, _only(outputs), _only(inputs), options.op)
        return self._run(options, outputs, [call])

    def reduce_scatter_single(self, options: Options, output: Any, tensor: Any) -> Work:
        return self.reduce_scatter_single_coalesced(options, [output], [tensor])

    def reduce_scatter_single_coalesced(
        self, options: Options, outputs: Tensors, inputs: Tensors
    ) -> Work:
        _require_count(outputs, len(inputs), "outputs")
        verb, pairs = self.group.reducescatter, zip(outputs, inputs, strict=True)
        return self._run(options, outputs, [(verb, o, Slices(i), options.op) for o, i in pairs])

    def alltoall(self, options: Options, outputs: Tensors, inputs: Tensors) -> Work:
        return self._run(options, outputs, [(self.group.alltoall, outputs, inputs)])

    def all_to_all_single(
        self, options: Options, output: Any, tensor: Any, output_rows: Any, input_rows: Any
    ) -> Work:
        call = (self.group.alltoall, Slices(output, output_rows), Slices(tensor, input_rows))
        return self._run(options, [output], [call])

    def gather(self, options: Options, outputs: list[Tensors], inputs: Tensors) -> Work:
        parts = _only(outputs or [[]])
        return self._run(options, parts, [(self.group.gather, parts, _only(inputs), options.root)])

    def scatter(self, options: Options, outputs: Tensors, inputs: list[Tensors]) -> Work:
        call = (self.group.scatter, _only(outputs), _only(inputs or [[]]), options.root)
        return self._run(options, outputs, [call])

    def barrier(self, options: Options) -> Work:
        return self._run(options, [], [(self.group.barrier,), (self._unseen.raise_failure,)])

    def send(self, options: Options, tensors: Tensors, peer: int, tag: int) -> Work:
        return PairWork(tensors, self._unseen, self.group.start_send(_only(tensors), peer, tag))

    def recv(self, options: Options, tensors: Tensors, peer: int | None, tag: int) -> Work:
        return PairWork(tensors, self._unseen, self.group.start_recv(_only(tensors), peer, tag))

    def recv_anysource(self, options: Options, tensors: Tensors, tag: int) -> Work:
        return self.recv(options, tensors, None, tag)

    def shutdown(self) -> None:
        try:
            self._calls.drain()
            self._unseen.finish()
        finally:
            self._calls.stop()

    def abort(self) -> None:
        self._calls.stop()

    def _run(self, options: Options, results: Tensors, calls: list[Call]) -> Work:
        try:
            if options.is_async:
                self.group.require_usable()
                marks: list[_native.Pending] = []
                calls = [tuple(_marked(list(call), marks, options.timeout)) for call in calls]
                calls = [*((mark.wait, None) for mark in marks), *calls]
                work = QueuedWork(results, self._unseen)
                return self._calls.start(work, functools.partial(self._make, options, calls))
            self._calls.drain()
            self._make(options, calls)
        except FerryError:
            self._unseen.note_raised()
            raise
        return Work(results)

    def _make(self, options: Options, calls: list[Call]) -> None:
        self.group.set_call_timeout(options.timeout)
        try:
            for verb, *arguments in calls:
                verb(*arguments)
        finally:
            self.group.set_call_timeout(None)


def _marked(argument: Any, marks: list[_native.Pending], timeout: float | None) -> Any:
    """A queued call follows the work that is on the caller's stream now, and no later kernel."""
    if isinstance(argument, list):
        return [_marked(each, marks, timeout) for each in argument]
    if isinstance(argument, Slices):
        return Slices(_marked(argument.tensor, marks, timeout), argument.rows)
    on_device = hasattr(argument, "device") and devices.is_real(str(argument.device))
    return mark_stream(argument, marks, timeout) if on_device else argument


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgumentError(
            f"a call takes one tensor or list on each rank, not {len(items)}"
        )
    return items[0]


def _require_count(items: list[Any], count: int, what: str) -> None:
    if len(items) != count:
        raise InvalidArgumentError(f"the call needs {count} {what}, not {len(items)}")

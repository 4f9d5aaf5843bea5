"""One version's tensors, a batch at a time."""

import operator
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from tensorferry._buffers import devices
from tensorferry._errors import (
    InvalidArgumentError,
    PeerLostError,
    StaleTicketError,
    VersionDroppedError,
)
from tensorferry._plan.batching import batches
from tensorferry._plan.destination import reading
from tensorferry._plan.manifest import Leaf, Node
from tensorferry._plan.new_trees import NewTree
from tensorferry._plan.paths import Path, Selection, dotted
from tensorferry._plan.trees import hold
from tensorferry._weights.background import Background
from tensorferry._weights.client import ShareClient, Wish
from tensorferry._weights.source import Identity, Source
from tensorferry._weights.waiting import Waiter

# The hold is renewed only while the iterator runs, and the caller may take long over one tensor.
_HOLD_SECONDS = 300.0


Batch: TypeAlias = list[tuple[str, Any]]


def array_kind(framework: str | None, device: object) -> dict[str, Any]:
    """The fields in which a new array's ``Spec`` differs from the source's."""
    if framework not in (None, "torch", "numpy"):
        raise InvalidArgumentError(f"the framework is 'torch' or 'numpy', not {framework!r}")
    kind: dict[str, Any] = {"torch": framework == "torch", "cupy": False} if framework else {}
    return kind if device is None else kind | {"device": devices.checked_name(device)}


class TensorStream:
    """Until the first batch has arrived, a dropped version gives way to a later one."""

    def __init__(
        self,
        client: ShareClient,
        selection: Selection,
        kind: dict[str, Any],
        wish: Wish,
        max_bytes: int,
        timeout: float,
        on_end: Callable[[Identity], None],
    ) -> None:
        if operator.index(max_bytes) < 1:
            raise InvalidArgumentError(f"max_bytes is 1 or more, not {max_bytes}")
        self._client = client
        self._selection = selection
        self._kind = kind
        self._wish = wish
        self._max_bytes = max_bytes
        self._timeout = timeout
        self._on_end = on_end
        self._waiter = Waiter()
        self._batches: Iterator[Batch] | None = None

    def blocking(self) -> Iterator[tuple[str, Any]]:
        with self._client:
            while batch := self._next_batch():
                while batch:
                    yield batch.pop()
        self._on_end(self._identity)

    async def awaiting(self) -> AsyncIterator[tuple[str, Any]]:
        with self._client:
            while batch := await Background(lambda _: self._next_batch(), self._waiter):
                while batch:
                    yield batch.pop()
        self._on_end(self._identity)

    def _next_batch(self) -> Batch:
        """Its last tensor comes first, so that each is let go of as it is handed out."""
        if self._batches is None:
            try:
                return self._client.obtain(self._wish, self._start, self._timeout, self._waiter)
            except BaseException:
                self._client.close()  # It may have connected since a cancelled task closed it.
                raise
        with self._waiter.beating(self._client.renew_hold):
            return next(self._batches, [])

    def _start(self, source: Source) -> Batch:
        self._client.note(hold_seconds=_HOLD_SECONDS)
        self._identity = source.identity
        self._batches = _read_batches(
            source, self._selection, self._kind, self._max_bytes, self._wait_for_room
        )
        return next(self._batches, [])

    def _wait_for_room(self) -> None:
        # A version that was asked for by number has no substitute, so a wait only costs it time.
        if self._wish.version is None:
            self._client.wait_for_room(self._identity.number, self._timeout, self._waiter)


def _read_batches(
    source: Source,
    selection: Selection,
    kind: dict[str, Any],
    max_bytes: int,
    wait_for_room: Callable[[], None],
) -> Iterator[Batch]:
    manifest = source.manifest
    wanted = {
        path: node._replace(spec=replace(node.spec, **kind))
        for path, node in selection.among(manifest.nodes, "the share").items()
        if isinstance(node, Leaf)
    }
    lease = source.lease([rank for rank, size in enumerate(manifest.sizes) if size])

    def read(leaves: dict[Path, Node]) -> Batch:
        tree = NewTree(manifest, leaves, "the share")
        arrays = tree.allocate()
        carry = lease.carry_for(tree.plan) if lease else reading(source.read)
        tree.plan.run(hold(arrays, writable=True), carry, [])
        return [(dotted(path), tree.entry(path, arrays)) for path in reversed(leaves)]

    sizes = {path: leaf.spec.nbytes for path, leaf in wanted.items()}
    # Half, since the caller still has the last tensor of one batch while the next arrives.
    planned = list(batches(sizes, max_bytes // 2))
    for number, paths in enumerate(planned):
        try:
            batch = read({path: wanted[path] for path in paths})
            # Once the caller has a tensor, the stream cannot move to another version.
            if number == 0 and len(planned) > 1 and not lease:
                wait_for_room()
            yield batch
        except StaleTicketError as error:
            if number == 0 or isinstance(error, PeerLostError):
                raise
            raise VersionDroppedError(
                f"version {source.identity.number} was dropped before all of its tensors had "
                "arrived: share it with a higher keep, and without snapshot=False"
            ) from None

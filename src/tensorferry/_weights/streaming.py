"""One version's tensors, a batch at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

from tensorferry._errors import PeerLostError, StaleTicketError, VersionDroppedError
from tensorferry._plan.destination import reading
from tensorferry._plan.manifest import Leaf, Node
from tensorferry._plan.new_trees import NewTree
from tensorferry._plan.paths import Path, Selection, dotted
from tensorferry._plan.trees import hold
from tensorferry._weights.client import ShareClient, Wish
from tensorferry._weights.source import Source
from tensorferry._weights.waiting import Waiter

# The hold is renewed only while the iterator runs, and the caller may take long over one tensor.
_HOLD_SECONDS = 300.0


def stream_tensors(
    client: ShareClient, selection: Selection, wish: Wish, max_bytes: int, timeout: float
) -> Iterator[tuple[str, Any]]:
    """Until the first batch has arrived, a dropped version gives way to a later one."""

    def start(source: Source) -> tuple[list[tuple[str, Any]], Iterator[list[tuple[str, Any]]]]:
        client.note(hold_seconds=_HOLD_SECONDS)
        batches = _read_batches(source, selection, max_bytes)
        return next(batches, []), batches

    waiter = Waiter()
    with client:
        batch, batches = client.obtain(wish, start, timeout, waiter)
        while batch:
            batch.reverse()
            while batch:
                yield batch.pop()
            with waiter.beating(client.renew_hold):
                batch = next(batches, [])


def _read_batches(
    source: Source, selection: Selection, max_bytes: int
) -> Iterator[list[tuple[str, Any]]]:
    manifest = source.manifest
    wanted = selection.among(manifest.nodes, "the share")
    lease = source.lease([rank for rank, size in enumerate(manifest.sizes) if size])

    def read(leaves: dict[Path, Node]) -> list[tuple[str, Any]]:
        tree = NewTree(manifest, leaves, "the share")
        arrays = tree.allocate()
        carry = lease.carry_for(tree.plan) if lease else reading(source.read)
        tree.plan.run(hold(arrays, writable=True), carry, [])
        return [(dotted(path), tree.entry(path, arrays)) for path in leaves]

    # Half, since the caller still has the last tensor of one batch while the next arrives.
    for number, leaves in enumerate(_batches(wanted, max_bytes // 2)):
        try:
            yield read(leaves)
        except StaleTicketError as error:
            if number == 0 or isinstance(error, PeerLostError):
                raise
            raise VersionDroppedError(
                f"version {source.identity.number} was dropped before all of its tensors had "
                "arrived: share it with a higher keep"
            ) from None


def _batches(wanted: Mapping[Path, Node], limit: int) -> Iterator[dict[Path, Node]]:
    batch: dict[Path, Node] = {}
    nbytes = 0
    for path, node in wanted.items():
        if not isinstance(node, Leaf):
            continue
        if batch and nbytes + node.spec.nbytes > limit:
            yield batch
            batch, nbytes = {}, 0
        batch[path] = node
        nbytes += node.spec.nbytes
    if batch:
        yield batch

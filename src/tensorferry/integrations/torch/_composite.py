"""The forms that Gloo takes beside one dense tensor a rank, made of a group's plain calls."""

import functools
from typing import Any

import torch

from tensorferry._buffers import copy
from tensorferry._collectives import Group, Slices
from tensorferry._errors import InvalidArgumentError

_COMBINE = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def require_alike(tensors: list[Any]) -> None:
    if len({(each.shape, each.dtype, each.layout) for each in tensors}) != 1:
        raise InvalidArgumentError("the list needs tensors of one shape, dtype and layout")


@torch.no_grad()  # type: ignore[untyped-decorator]
def combined(tensors: list[Any], op: str) -> Any:
    """One rank's contribution to an allreduce of several tensors, or of sparse ones."""
    require_alike(tensors)
    if op not in _COMBINE or (tensors[0].is_sparse and op != "sum"):
        kind = "sparse tensors" if tensors[0].is_sparse else "a list of tensors"
        raise InvalidArgumentError(f"there is no reduction {op} of {kind}")
    total = functools.reduce(_COMBINE[op], [each.cpu() for each in tensors])
    return total.div_(len(tensors)) if op == "avg" else total


def copy_to_each(targets: list[Any], source: Any) -> None:
    for target in targets:
        copy(target, source)


@torch.no_grad()  # type: ignore[untyped-decorator]
def allreduce_sparse(group: Group, tensors: list[Any], own: Any) -> None:
    """Every rank gathers all the entries, and adds them up in the order of the ranks."""
    own = own.coalesce()
    indices, values = own.indices(), own.values()
    # A tensor without elements has the ranks compare their shapes and dtypes.
    group.broadcast(values.new_empty((0, own.sparse_dim(), *own.shape)), 0)
    counts = torch.empty(group.size, dtype=torch.int64, device="cpu")
    group.allgather(Slices(counts), counts.new_tensor([len(values)]))
    all_indices = [indices.new_empty((len(indices), count)) for count in counts.tolist()]
    all_values = [values.new_empty((count, *values.shape[1:])) for count in counts.tolist()]
    group.allgather(all_indices, indices)
    group.allgather(all_values, values)
    parts = [
        torch.sparse_coo_tensor(*entries, own.shape, check_invariants=True)
        for entries in zip(all_indices, all_values, strict=True)
    ]
    total = functools.reduce(torch.add, parts).coalesce()
    for tensor in tensors:
        tensor.copy_(total)

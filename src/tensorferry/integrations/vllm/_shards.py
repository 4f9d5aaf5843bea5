"""One trainer rank's part of a vLLM ``WeightSource``, as a tree to share."""

from typing import Any

import numpy as np
from vllm.distributed.weight_transfer import Shard

import tensorferry as ferry
from tensorferry._errors import InvalidArgumentError


def tree_of(source: Any, rank: int) -> dict[str, Any]:
    """Shards stay where they are. Of a whole tensor, only the first owner's copy is shared."""
    declared = {meta.name: meta for meta in source.metadata}
    is_local = source.implements_iter_local()
    tree, yielded = {}, []
    for name, tensor in source.iter_local() if is_local else source.iter_full():
        yielded.append(name)
        if (meta := declared.get(name)) is None:
            break
        owners = meta.owners or (0,)
        if tuple(tensor.shape) != meta.shape:
            tree[name] = _shard(tensor.detach(), meta, rank)
        elif rank == owners[0]:
            # A tensor that was gathered or converted must not stay on the device until the last
            # has come, and the source may use its memory again for the next.
            is_temporary = not is_local or len(owners) > 1
            tree[name] = tensor.detach().to("cpu", copy=True) if is_temporary else tensor.detach()
    if differing := set(yielded).symmetric_difference(source.owned_names(rank)):
        raise InvalidArgumentError(
            f"the source's metadata and rank {rank}'s tensors differ in {sorted(differing)[:3]}"
        )
    return tree


def _shard(tensor: Any, meta: Any, rank: int) -> ferry.Slice:
    start, size = [0] * len(meta.shape), list(meta.shape)
    if meta.placements:
        coordinate = np.unravel_index(meta.owners.index(rank), meta.mesh_shape)
        for placement, index, ways in zip(
            meta.placements, coordinate, meta.mesh_shape, strict=True
        ):
            if isinstance(placement, Shard):
                # As in torch.chunk, the last pieces are short or empty.
                axis = placement.dim
                chunk = -(-size[axis] // ways)
                offset = min(chunk * int(index), size[axis])
                start[axis] += offset
                size[axis] = min(chunk, size[axis] - offset)
    if tensor.numel() == 0 and 0 in size:
        tensor = tensor.new_empty(size)
    if list(tensor.shape) != size:
        raise InvalidArgumentError(
            f"{meta.name} has the shape {list(tensor.shape)} on rank {rank}, "
            f"and the source's metadata says {size}"
        )
    return ferry.Slice(tensor, start, meta.shape)

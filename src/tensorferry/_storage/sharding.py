"""Saving a folder of shards, so that it always has one whole checkpoint.

No new shard has the name of an old one, and replacing the index switches from the old to the new.
"""

import contextlib
import json
import operator
import os
import secrets
from collections.abc import Iterable, Mapping

import numpy as np

from tensorferry._errors import FerryError, InvalidArgumentError
from tensorferry._plan.batching import batches
from tensorferry._storage import paths
from tensorferry._storage.checkpoint import listed_in
from tensorferry._storage.contents import Tensors
from tensorferry._storage.folders import OWN_SHARD, SAVE_TAG
from tensorferry._storage.store import Content, Store
from tensorferry._weights.group import Group

_SINGLE = "model.safetensors"
_INDEX = f"{_SINGLE}.index.json"
_USUAL_SHARD_BYTES = 5 * 10**9


def save_shards(
    store: Store,
    folder: str,
    tensors: Tensors,
    metadata: Mapping[str, str] | None,
    max_bytes: int | None,
    group: Group,
) -> None:
    sizes = {name: spec.nbytes for name, spec in tensors.specs.items()}
    with contextlib.ExitStack() as cleanup:
        if group.rank == 0:
            exclusive = cleanup.enter_context(store.claiming(folder))
            before = _names_in(store, folder)
            old = listed_in(store, os.path.join(folder, _INDEX)) if _INDEX in before else set()
            _refuse_other_stem(folder, before)
            like = _SINGLE if _SINGLE in before else _INDEX
            # The usual names are kept for a folder that no other save has used or may be using.
            fresh = exclusive and not any(
                name == _INDEX or OWN_SHARD.fullmatch(name) for name in before
            )
            limit = max_bytes or min(_USUAL_SHARD_BYTES, -(-sum(sizes.values()) // group.size))
            proposal = [limit, "" if fresh else SAVE_TAG + secrets.token_hex(4), like]
        limit, tag, like = group.agree(
            proposal if group.rank == 0 else None, operator.itemgetter(0)
        )
        split = list(batches(sizes, limit)) or [[]]
        shards = {
            f"model-{number:05}-of-{len(split):05}{tag}.safetensors": names
            for number, names in enumerate(split, 1)
        }
        own = list(shards)[group.rank :: group.size]
        # transformers before version 5 refuses a file that does not name its framework.
        fields = {"format": "pt", **(metadata or {})}
        contents = {name: tensors.as_file(shards[name], fields) for name in own}
        if group.rank != 0:
            if not store.may_have(folder):
                raise _not_shared(folder, f"rank {group.rank} does not see the folder")
            group.barrier()
            _write(store, folder, contents, like)
            group.barrier()
            group.barrier()
            return
        try:
            with store.writing(
                os.path.join(folder, _INDEX), os.path.join(folder, like)
            ) as write_index:
                group.barrier()
                _write(store, folder, contents, like)
                group.barrier()
                _require_all(store, folder, shards)
                write_index(_index_of(shards, sum(sizes.values())))
        except BaseException:
            with contextlib.suppress(FerryError):
                if listed_in(store, os.path.join(folder, _INDEX)).isdisjoint(shards):
                    _remove(store, folder, shards)
            raise
        # Loaders take this file before an index, so the switch is complete only without it.
        if _SINGLE in before:
            store.remove(os.path.join(folder, _SINGLE))
        # Without the claim, a shard that no index lists may be that of a running save.
        _remove(store, folder, filter(OWN_SHARD.fullmatch, before if exclusive else old))
        group.barrier()


def _refuse_other_stem(folder: str, names: list[str]) -> None:
    for name in names:
        if name.startswith("diffusion_pytorch_model.safetensors"):
            cause = f"saving {folder} failed: loaders would still take its {name}; use a new folder"
            raise InvalidArgumentError(paths.printable(cause))


def _not_shared(folder: str, cause: str) -> Exception:
    remedy = "all ranks need the same folder, on a file system that they share"
    return InvalidArgumentError(paths.printable(f"saving {folder} failed: {cause}; {remedy}"))


def _names_in(store: Store, folder: str) -> list[str]:
    with paths.explaining("saving", folder):
        return store.names_in(folder)


def _write(store: Store, folder: str, contents: dict[str, Content], like: str) -> None:
    try:
        for name, content in contents.items():
            with store.writing(os.path.join(folder, name), os.path.join(folder, like)) as write:
                write(content)
    except BaseException:
        _remove(store, folder, contents)
        raise


def _require_all(store: Store, folder: str, shards: Iterable[str]) -> None:
    if missing := sorted(set(shards).difference(_names_in(store, folder))):
        raise _not_shared(folder, f"rank 0 does not see {missing[0]}, which another has written")


def _remove(store: Store, folder: str, names: Iterable[str]) -> None:
    """No index lists these, so one that stays does no harm."""
    for name in names:
        with contextlib.suppress(FerryError):
            store.remove(os.path.join(folder, name))


def _index_of(shards: dict[str, list[str]], nbytes: int) -> Content:
    weight_map = {name: shard for shard, names in shards.items() for name in names}
    index = {"metadata": {"total_size": nbytes}, "weight_map": weight_map}
    return Content.of(np.frombuffer(f"{json.dumps(index, indent=2)}\n".encode(), np.uint8))

"""``save``: tensors into a safetensors file, or into shards and their index."""

import contextlib
import operator
import os
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

from tensorferry._engine.address import Address, network_id
from tensorferry._engine.engine import CoreEngine
from tensorferry._errors import InvalidArgumentError
from tensorferry._storage import header, paths
from tensorferry._storage.contents import LocalTensors, SharedTensors, savable
from tensorferry._storage.sharding import save_shards
from tensorferry._storage.stores import store_for
from tensorferry._weights import group as groups
from tensorferry._weights.client import ShareClient, Wish
from tensorferry._weights.share import Share
from tensorferry._weights.source import Manifests
from tensorferry._weights.waiting import Waiter


def save(
    tensors: Any,
    path: paths.PathLike,
    metadata: Mapping[str, str] | None = None,
    *,
    max_shard_bytes: int | None = None,
    group: Any = None,
) -> None:
    """Write a dict of tensors, or a module's, as safetensors: each name with its values in C order.

    Once this returns, the checkpoint is on the disk. After an error or a kill, ``path`` has the
    whole old checkpoint or the whole new one. A link to a file is replaced, not followed.

    Args:
        path: A file or an ``s3://`` URL. With either option below, it is a folder, which gets
            shards and an index as Hugging Face's libraries write them.
        max_shard_bytes: The most bytes of tensors in a shard, unless one tensor has more.
        group: The ``torch.distributed`` group whose ranks make this call together, each with its
            own DTensors, ``Slice`` objects or whole tensors.
    """
    if group is not None:
        return _save_together(tensors, path, metadata, max_shard_bytes, group)
    name = _checked(path, metadata, max_shard_bytes)
    with _refusing(name), store_for(name) as store:
        local = LocalTensors(savable(tensors))
        if max_shard_bytes is not None:
            return save_shards(store, name, local, metadata, max_shard_bytes, groups.Group())
        content = local.as_file(list(local.specs), metadata)
        with store.writing(name) as write:
            write(content)


def _save_together(
    tensors: Any,
    path: paths.PathLike,
    metadata: Mapping[str, str] | None,
    max_shard_bytes: int | None,
    group: Any,
) -> None:
    """Each rank writes some of the shards, and reads their pieces from the ranks that have them."""

    def own_tensors() -> dict[str, Any]:
        # The share calls this, and passes one rank's bad argument on to the others.
        with _refusing(_checked(path, metadata, max_shard_bytes)):
            return savable(tensors)

    waiter = Waiter()
    with contextlib.ExitStack() as cleanup:
        engine = cleanup.enter_context(CoreEngine(_address_for(group)))
        share = Share(engine, own_tensors, group=group, snapshot=False)
        ranks = cleanup.enter_context(groups.join(engine, group))
        name = paths.name_of(path)
        with ranks.call(waiter), _refusing(name), store_for(name) as store:
            with ShareClient(engine, share.ticket, Manifests()) as client:
                source = client.obtain(Wish(0), lambda source: source, engine._timeout, waiter)
            save_shards(store, name, SharedTensors(source), metadata, max_shard_bytes, ranks)


def _address_for(group: Any) -> str:
    if len(set(groups.gather(network_id(), group))) == 1:
        return "127.0.0.1:0"
    return str(Address.parse(os.environ.get("TENSORFERRY_HOST") or "0.0.0.0", default_port=0))


def _checked(path: paths.PathLike, metadata: object, max_shard_bytes: int | None) -> str:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata is a dict of text, not {type(metadata).__name__}")
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata maps text to text, not {key!r} to {type(value).__name__}")
    if not isinstance(max_shard_bytes, SupportsIndex | None):
        raise TypeError(f"max_shard_bytes is a whole number, not {max_shard_bytes!r}")
    if max_shard_bytes is not None and operator.index(max_shard_bytes) < 1:
        raise InvalidArgumentError(f"max_shard_bytes is 1 or more, not {max_shard_bytes}")
    return paths.name_of(path)


@contextlib.contextmanager
def _refusing(path: str) -> Iterator[None]:
    try:
        yield
    except header.FormatError as error:
        raise InvalidArgumentError(paths.printable(f"saving {path} failed: {error}")) from None

"""``load``: a safetensors checkpoint into new tensors, or into existing ones."""

import collections
import contextlib
import operator
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry._buffers import Spec, devices, dtypes
from tensorferry._buffers.arrays import array_over, new_array
from tensorferry._buffers.spec import Bytes
from tensorferry._errors import InvalidArgumentError, UnavailableError
from tensorferry._plan.batching import batches
from tensorferry._plan.destination import Destination
from tensorferry._plan.manifest import Branch, Leaf, Manifest, Node, Part, whole
from tensorferry._plan.modules import is_module
from tensorferry._plan.paths import Path, dotted
from tensorferry._storage.checkpoint import Checkpoint, Shard
from tensorferry._storage.paths import PathLike
from tensorferry._storage.store import failure

# Smaller tensors would waste too much of the page that each block of an arena ends in.
_ARENA_BYTES = 64 << 10


def load(
    path: PathLike,
    framework: str = "torch",
    device: object = "cpu",
    names: Iterable[str] | None = None,
    into: Any = None,
    *,
    cast: bool = False,
    prefix: str = "",
    direct: bool | None = None,
) -> Any:
    """Read a safetensors checkpoint into a dict of aligned, writable tensors that own their memory.

    Args:
        path: A file, the index of a sharded checkpoint or a model's folder, or its ``s3://`` URL.
        framework: "torch" or "numpy".
        device: "cpu", "cuda:N" or "npu:N". There, "numpy" gives ``DeviceArray`` objects.
        names: The tensors to read. A dotted prefix, such as "layers.0", picks all below it.
        into: A module, or a dict of tensors, DTensors and ``Slice`` objects, to fill in place and
            return. Without ``names``, all of them are filled. Names, shapes and dtypes are checked
            before any byte moves.
        cast: Whether to convert floats to the types that ``into`` has.
        prefix: Goes before the checkpoint's names, in ``into`` or in the result.
        direct: False reads through the page cache, which speeds up the next load, and True bypasses
            it. By default the cache is used if it already holds the data.

    Raises:
        CheckpointError: A file is missing, damaged or in another format.
    """
    device = _checked(framework, device, prefix)
    if not (isinstance(into, Mapping | None) or is_module(into)):
        raise TypeError(f"`into` is a dict of tensors or a module, not {type(into).__name__}")
    with Checkpoint(path) as checkpoint:
        if into is None:
            tensors = _load_new(checkpoint, checkpoint.select(names), framework, device, direct)
            return {prefix + name: tensor for name, tensor in tensors.items()}
        chosen = None if names is None else checkpoint.select(names)
        _fill(checkpoint, into, chosen, prefix, bool(cast), direct)
        return into


def load_each(
    path: PathLike,
    framework: str = "torch",
    device: object = "cpu",
    names: Iterable[str] | None = None,
    *,
    prefix: str = "",
    max_bytes: int = 1 << 30,
    direct: bool | None = None,
) -> Iterator[tuple[str, Any]]:
    """Like ``load``, but yield each name and tensor in turn, in the order of the files.

    It holds ``max_bytes`` at most, unless one tensor is larger than half of that.
    """

    def each() -> Iterator[tuple[str, Any]]:
        with checkpoint:
            # Half, since the caller still has the last tensor of one batch while the next arrives.
            for batch in batches(sizes, max_bytes // 2):
                tensors = _load_new(checkpoint, batch, framework, name_of_device, direct)
                for name in batch:
                    yield prefix + name, tensors.pop(name)

    name_of_device = _checked(framework, device, prefix)
    if operator.index(max_bytes) < 1:
        raise InvalidArgumentError(f"max_bytes is 1 or more, not {max_bytes}")
    with contextlib.ExitStack() as on_error:
        checkpoint = on_error.enter_context(Checkpoint(path))
        ordered = _in_file_order(checkpoint, checkpoint.select(names))
        sizes = {name: checkpoint.find(name)[1].nbytes for name in ordered}
        on_error.pop_all()
    tensors = each()
    weakref.finalize(tensors, checkpoint.close)  # A generator that never starts runs no `with`.
    return tensors


def _checked(framework: str, device: object, prefix: str) -> str:
    """Return the device's name."""
    if framework not in ("torch", "numpy"):
        raise InvalidArgumentError(f"the framework is 'torch' or 'numpy', not {framework!r}")
    if not isinstance(prefix, str):
        raise TypeError(f"a prefix is text, not {type(prefix).__name__}")
    return devices.checked_name(device)


def _in_file_order(checkpoint: Checkpoint, names: list[str]) -> list[str]:
    places = {name: checkpoint.find(name) for name in names}
    return sorted(names, key=lambda name: (places[name][0].path, places[name][1].start))


def stored_spec(checkpoint: Checkpoint, name: str, torch: bool) -> Spec:
    shard, entry = checkpoint.find(name)
    spec = entry.kind.spec(entry.shape, torch)
    if spec is None:
        described = f"the dtype {entry.kind.code} and the shape {list(entry.shape)}"
        raise failure(shard.path, f"tensor {name!r} has {described}, which no framework can hold")
    return spec


def _load_new(
    checkpoint: Checkpoint, names: list[str], framework: str, device: str, direct: bool | None
) -> dict[str, Any]:
    torch = framework == "torch"
    specs = {name: replace(stored_spec(checkpoint, name, torch), device=device) for name in names}
    if torch and dtypes.optional_module("torch") is None:
        raise UnavailableError("torch is not installed: install it, or pass framework='numpy'")
    for name in {spec.dtype: name for name, spec in specs.items()}.values():
        _require_dtype(checkpoint, name, specs[name], framework)

    if devices.is_real(device):
        tensors = {name: new_array(spec) for name, spec in specs.items()}
        _fill(checkpoint, tensors, names, "", False, direct)
        return tensors

    # In the order of the file, so that neighbours there are neighbours in memory.
    ordered = _in_file_order(checkpoint, names)
    memory = dict(zip(ordered, _allocate([specs[name].nbytes for name in ordered]), strict=True))
    checkpoint.read(memory.items(), direct)
    return {name: array_over(spec, memory[name]) for name, spec in specs.items()}


def _require_dtype(checkpoint: Checkpoint, name: str, spec: Spec, framework: str) -> None:
    with contextlib.suppress(UnavailableError):
        if (dtypes.to_torch if spec.torch else dtypes.to_numpy)(spec.dtype) is not None:
            return
    shard, entry = checkpoint.find(name)
    needs_extra = not spec.torch and entry.kind.bits >= 8
    hint = ": install a recent ml_dtypes" if needs_extra else ""
    cause = f"tensor {name!r} has the dtype {entry.kind.code}, which {framework} lacks{hint}"
    raise failure(shard.path, cause)


def _allocate(sizes: list[int]) -> list[Bytes]:
    large = iter(_native.allocate_side_by_side([size for size in sizes if size >= _ARENA_BYTES]))
    return [next(large) if size >= _ARENA_BYTES else np.empty(size, np.uint8) for size in sizes]


def _fill(
    checkpoint: Checkpoint,
    into: Any,
    names: list[str] | None,
    prefix: str,
    cast: bool,
    direct: bool | None,
) -> None:
    picked = None if names is None else [prefix + name for name in names]
    destination = Destination("the checkpoint", picked, cast)
    with _refusing(checkpoint):
        entries = destination.look_at(into)
    hint = ""
    if names is None:
        names = [name for name in checkpoint.names if (prefix + name,) in entries]
        hint = "" if names else _suggest_prefix(checkpoint, entries)
    manifest, shards = _manifest_of(checkpoint, names, prefix)
    with _refusing(checkpoint, hint):
        filling = destination.begin(into, manifest, [])
        filling.run(checkpoint.store.carry([shard.blob for shard in shards], direct))


def _manifest_of(
    checkpoint: Checkpoint, names: list[str], prefix: str
) -> tuple[Manifest, list[Shard]]:
    """Each shard of the checkpoint counts as a rank."""
    nodes: dict[Path, Node] = {(): Branch("dict")}
    parts: list[Part] = []
    ranks: dict[Shard, int] = {}
    for name in names:
        spec, (shard, entry) = stored_spec(checkpoint, name, torch=False), checkpoint.find(name)
        nodes[prefix + name,] = Leaf(spec, len(parts))
        shards = whole(spec, ranks.setdefault(shard, len(ranks)))
        parts.append(Part(spec, shards, [shard.header.data_start + entry.start]))
    return Manifest(nodes, parts, [shard.blob.size for shard in ranks]), list(ranks)


def _suggest_prefix(checkpoint: Checkpoint, entries: Iterable[Path]) -> str:
    stored = set(checkpoint.names)
    prefixes = collections.Counter(
        name[:end]
        for name in map(dotted, entries)
        for end in [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        if name[end:] in stored
    )
    return "".join(f"; the names match with prefix={each!r}" for each, _ in prefixes.most_common(1))


@contextlib.contextmanager
def _refusing(checkpoint: Checkpoint, hint: str = "") -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise failure(checkpoint.path, f"{error}{hint}", InvalidArgumentError) from None

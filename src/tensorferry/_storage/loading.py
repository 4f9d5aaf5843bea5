"""``load``: a safetensors checkpoint into new tensors, or into existing ones."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry._buffers import Spec, View, devices, dtypes
from tensorferry._buffers.arrays import array_over, new_array
from tensorferry._buffers.spec import Bytes
from tensorferry._errors import InvalidArgumentError, UnavailableError
from tensorferry._storage.checkpoint import Checkpoint, failure
from tensorferry._storage.paths import PathLike
from tensorferry._storage.views import view_of_named

# Smaller tensors would waste too much of the page that each block of an arena ends in.
_ARENA_BYTES = 64 << 10


def load(
    path: PathLike,
    framework: str = "torch",
    device: object = "cpu",
    names: Iterable[str] | None = None,
    into: Any = None,
    *,
    direct: bool | None = None,
) -> Any:
    """Read a safetensors checkpoint into a dict of aligned, writable tensors that own their memory.

    Args:
        path: A file, the index of a sharded checkpoint, or a model's folder.
        framework: "torch" or "numpy".
        device: "cpu", "cuda:N" or "npu:N". There, "numpy" gives ``DeviceArray`` objects.
        names: The tensors to read. A dotted prefix, such as "layers.0", picks all below it.
        into: A dict of tensors to fill in place and return. Without ``names``, all of them are
            filled. Names, shapes and dtypes are checked before any byte moves.
        direct: False reads through the page cache, which speeds up the next load, and True bypasses
            it. By default the cache is used if it already holds the data.

    Raises:
        CheckpointError: A file is missing, damaged or in another format.
    """
    if framework not in ("torch", "numpy"):
        raise InvalidArgumentError(f"the framework is 'torch' or 'numpy', not {framework!r}")
    device = devices.checked_name(device)
    if not isinstance(into, Mapping | None):
        raise TypeError(f"`into` is a dict of tensors, not {type(into).__name__}")
    with Checkpoint(path) as checkpoint:
        if into is None:
            return _load_new(checkpoint, checkpoint.select(names), framework, device, direct)
        _fill(checkpoint, into, None if names is None else checkpoint.select(names), direct)
        return into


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
        checkpoint.read(tensors.items(), direct)
        return tensors

    # In the order of the file, so that neighbours there are neighbours in memory.
    places = {name: checkpoint.find(name) for name in names}
    ordered = sorted(names, key=lambda name: (places[name][0].path, places[name][1].start))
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
    checkpoint: Checkpoint, into: Mapping[str, Any], names: list[str] | None, direct: bool | None
) -> None:
    stored = set(checkpoint.names)
    chosen = [name for name in into if name in stored] if names is None else names
    targets = {name: _target_for(checkpoint, into, name) for name in chosen}
    firsts: dict[object, str] = {}
    ties = [
        (first, name)
        for name, view in targets.items()
        if view.spec.nbytes and (first := firsts.setdefault(_place(view), name)) != name
    ]
    # A tensor that nothing fills would silently keep its old values. A tied one is filled.
    for name in into if names is None else ():
        if name not in stored and _place(_view(into, name)) not in firsts:
            cause = f"it has no tensor named {name!r}: pass names= to fill only a part of `into`"
            raise failure(checkpoint.path, cause, InvalidArgumentError)
    _refuse_overlaps(checkpoint, {name: targets[name] for name in firsts.values()})

    for first, name in ties:
        one, other = (np.empty(targets[name].spec.nbytes, np.uint8) for _ in range(2))
        checkpoint.read([(first, one), (name, other)], direct)
        if not np.array_equal(one, other):
            cause = f"{first!r} and {name!r} are tied in `into`, but differ in the checkpoint"
            raise failure(checkpoint.path, cause, InvalidArgumentError)
    checkpoint.read([(name, targets[name]) for name in firsts.values()], direct)


def _place(view: View) -> object:
    return view.address, view.shape, view.strides, view.itemsize


def _view(into: Mapping[str, Any], name: str) -> View:
    return view_of_named(into[name], f"{name!r} of `into` cannot be filled")


def _target_for(checkpoint: Checkpoint, into: Mapping[str, Any], name: str) -> View:
    spec = stored_spec(checkpoint, name, torch=False)
    if name not in into:
        raise failure(checkpoint.path, f"`into` has no {name!r}", InvalidArgumentError)
    view = _view(into, name)
    if not (view.spec.nbytes == spec.nbytes if view.raw else view.spec.holds_the_same_as(spec)):
        cause = f"{name!r} is {spec} in the checkpoint and {view.spec} in `into`"
        raise failure(checkpoint.path, cause, InvalidArgumentError)
    if view.readonly:
        raise failure(checkpoint.path, f"{name!r} is read-only in `into`", InvalidArgumentError)
    return view


def _refuse_overlaps(checkpoint: Checkpoint, targets: dict[str, View]) -> None:
    """A file's verbs check this too, but see only one shard at a time."""
    reaching: list[tuple[int, str]] = []
    for start, end, name in sorted((*view.reach(), name) for name, view in targets.items()):
        reaching = [each for each in reaching if each[0] > start]
        for _, other in reaching:
            if targets[name].overlaps(targets[other]):
                cause = f"{name!r} and {other!r} overlap in `into`"
                raise failure(checkpoint.path, cause, InvalidArgumentError)
        reaching.append((end, name))

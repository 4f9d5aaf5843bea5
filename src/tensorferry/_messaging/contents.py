"""Messages that describe themselves, so that their receiver can make room for them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np

from tensorferry import _native
from tensorferry._buffers import Spec, view_of
from tensorferry._buffers.arrays import new_array
from tensorferry._buffers.spec import private_bytes
from tensorferry._engine import description
from tensorferry._errors import InvalidArgumentError
from tensorferry._plan import destination as planner
from tensorferry._plan.describing import describe
from tensorferry._plan.manifest import Leaf, Manifest
from tensorferry._plan.paths import Selection
from tensorferry._plan.trees import TreeReader

# Smaller buffers share one allocation, since fresh small pages cost more than the copy.
_OWN_ALLOCATION = 2 << 20
_ALIGNMENT = 64
_MAX_BUFFERS = 1 << 20


class Form(IntEnum):
    BUFFER = 0
    MANY = 1
    TREE = 2


_VERBS: dict[int, str] = {Form.BUFFER: "recv", Form.MANY: "recv_many", Form.TREE: "recv_tree"}


class PackedMessage(NamedTuple):
    buffers: Any
    form: Form
    note: bytes


class Destination(NamedTuple):
    """Where a message goes, and how to get the result once it is there."""

    buffers: Any
    result: Callable[[], Any]
    may_refuse: bool = False  # Whether `result` may raise, and the message has to go back then.


class _Group(NamedTuple):
    """Neighbours among many buffers that have one size and one kind of device."""

    number: int
    size: int
    stride: int  # In the shared allocation, or 0 if each gets its own.
    spec: Spec | None

    @classmethod
    def from_json(cls, count: Any, kind: Any) -> Self:
        spec = Spec.from_json(kind) if isinstance(kind, list) else None
        size = spec.nbytes if spec else kind
        if spec and spec != _as_bytes(spec):
            raise ValueError("a buffer is not described as bytes")
        if not (type(count) is type(size) is int and count > 0 and size >= 0):
            raise ValueError("a size is not a whole number")
        shares = spec is None and size < _OWN_ALLOCATION
        return cls(count, size, size + -size % _ALIGNMENT if shares else 0, spec)


def pack_many(buffers: Sequence[Any]) -> PackedMessage:
    if not isinstance(buffers, list | tuple):
        raise TypeError(f"expected a list or tuple of buffers, not {type(buffers).__name__}")
    if len(buffers) > _MAX_BUFFERS:
        raise InvalidArgumentError(f"a list holds at most {_MAX_BUFFERS} buffers")
    if set(map(type, buffers)) <= {np.ndarray, memoryview}:
        kinds: list[Any] = [buffer.nbytes for buffer in buffers]
    else:
        kinds = list(map(_kind_of, buffers))
    groups = [[len(list(alike)), kind] for kind, alike in itertools.groupby(kinds)]
    return PackedMessage(buffers, Form.MANY, description.encode(groups=groups))


def _kind_of(buffer: object) -> int | list[Any]:
    """Return a buffer's size or, if it is on a device, the spec of as many bytes there."""
    if type(buffer) is bytes or type(buffer) is bytearray:
        return len(buffer)
    spec = view_of(buffer).spec
    if spec.device == "cpu":
        return spec.nbytes
    return _as_bytes(spec).to_json()


def _as_bytes(spec: Spec) -> Spec:
    return replace(spec, shape=(spec.nbytes,), dtype="uint8", itemsize=1)


def pack_tree(tree: object) -> PackedMessage:
    layout, skeleton, *_ = TreeReader(Selection(None), fills=False).read(tree)
    manifest, positions = describe(layout)
    note = description.encode(**manifest.to_json(), values=skeleton.values())
    return PackedMessage([skeleton.arrays[position] for position in positions], Form.TREE, note)


def destination_for_buffer(
    allocate: Callable[[int], Any], claim: _native.PendingMessageOp, peer: str
) -> Destination:
    _require_form(claim, Form.BUFFER)
    buffer = allocate(claim.nbytes)
    return Destination(buffer, lambda: buffer)


def destination_for_many(claim: _native.PendingMessageOp, peer: str) -> Destination:
    _require_form(claim, Form.MANY)
    with description.decoding(claim.note, peer) as fields:
        groups = [_Group.from_json(*group) for group in fields["groups"]]
        if sum(group.number * group.size for group in groups) != claim.nbytes:
            raise ValueError("the sizes do not add up to the message")
        if sum(group.number for group in groups) > _MAX_BUFFERS:
            raise ValueError("it has too many buffers")

    slab = private_bytes(sum(group.number * group.stride for group in groups))
    targets: list[Any] = []
    arrays: list[Iterable[Any]] = []
    for count, size, stride, spec in groups:
        if stride:
            rows: Any = slab[: count * stride].reshape(count, stride)[:, :size]
            slab = slab[count * stride :]
            targets.append(rows)
        else:
            rows = [new_array(spec) if spec else private_bytes(size) for _ in range(count)]
            targets += rows
        arrays.append(rows)
    return Destination(targets, lambda: list(itertools.chain.from_iterable(arrays)))


def destination_for_tree(
    into: Any, stream: object, claim: _native.PendingMessageOp, peer: str
) -> Destination:
    _require_form(claim, Form.TREE)
    with description.decoding(claim.note, peer) as fields:
        manifest = Manifest.from_json(fields)
        values = manifest.checked_values(fields["values"])
        if manifest.sizes != [claim.nbytes]:
            raise ValueError("the tensors do not add up to the message")
        used = {node.part for node in manifest.nodes.values() if isinstance(node, Leaf)}
        if len(used) < len(manifest.parts):
            raise ValueError("some of its bytes belong to no tensor")
    filling = planner.Destination("the message").begin(into, manifest, values, stream)
    if not filling.plan.comparisons and (boxes := filling.plan.moves.as_one_buffer(filling.arrays)):
        return Destination(boxes, filling.finish)
    staged = private_bytes(claim.nbytes)
    return Destination(staged, lambda: filling.run(planner.copying([staged])), may_refuse=True)


def _require_form(claim: _native.PendingMessageOp, form: Form) -> None:
    if claim.form != form:
        verb = _VERBS.get(claim.form, "a later version of tensorferry")
        raise InvalidArgumentError(f"the next message is one for {verb}, not for {_VERBS[form]}")

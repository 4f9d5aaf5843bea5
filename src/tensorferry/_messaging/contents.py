"""Messages that describe themselves, so that their receiver can make room for them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tensorferry import _native
from tensorferry._buffers import Spec, view_of
from tensorferry._buffers.spec import private_bytes
from tensorferry._engine import description
from tensorferry._engine.landing import Landing
from tensorferry._engine.manifest import Manifest, describe
from tensorferry._errors import InvalidArgumentError

# Smaller buffers share one allocation, since fresh small pages cost more than the copy.
_OWN_ALLOCATION = 2 << 20
_ALIGNMENT = 64


class Form(IntEnum):
    BUFFER = 0
    MANY = 1
    TREE = 2


_VERBS: dict[int, str] = {Form.BUFFER: "recv", Form.MANY: "recv_many", Form.TREE: "recv_tree"}


class Parcel(NamedTuple):
    buffers: Any
    form: Form
    note: bytes


class Room(NamedTuple):
    """Where a message goes, and how to get the result once it is there."""

    buffers: Any
    result: Callable[[], Any]


def pack_many(buffers: Sequence[Any]) -> Parcel:
    if not isinstance(buffers, list | tuple):
        raise TypeError(f"expected a list or tuple of buffers, not {type(buffers).__name__}")
    sizes, on_devices = [], []
    for index, buffer in enumerate(buffers):
        if type(buffer) is np.ndarray or type(buffer) is memoryview:
            sizes.append(buffer.nbytes)
            continue
        spec = view_of(buffer, lasting=False).spec
        sizes.append(spec.nbytes)
        if spec.device != "cpu":
            flat = replace(spec, shape=(spec.nbytes,), dtype="uint8", itemsize=1)
            on_devices.append([index, flat.to_json()])
    return Parcel(buffers, Form.MANY, description.encode(sizes=sizes, on_devices=on_devices))


def pack_tree(tree: object) -> Parcel:
    fields, parts = describe(tree)
    return Parcel(parts, Form.TREE, description.encode(**fields))


def room_for_buffer(allocate: Callable[[int], Any], claim: _native.Posted, peer: str) -> Room:
    _require_form(claim, Form.BUFFER)
    buffer = allocate(claim.nbytes)
    return Room(buffer, lambda: buffer)


def room_for_many(claim: _native.Posted, peer: str) -> Room:
    _require_form(claim, Form.MANY)
    with description.decoding(claim.note, peer) as fields:
        sizes = fields["sizes"]
        if not all(type(size) is int and size >= 0 for size in sizes) or sum(sizes) != claim.nbytes:
            raise ValueError("the sizes do not add up to the message")
        specs = {index: Spec.from_json(spec) for index, spec in fields["on_devices"]}
        if any(spec.nbytes != sizes[index] for index, spec in specs.items()):
            raise ValueError("a buffer has two sizes")

    shares = [
        0 if size >= _OWN_ALLOCATION or index in specs else size + -size % _ALIGNMENT
        for index, size in enumerate(sizes)
    ]
    slab = private_bytes(sum(shares))
    arrays = [
        slab[start : start + size] if share else private_bytes(0 if index in specs else size)
        for index, (start, share, size) in enumerate(
            zip(itertools.accumulate(shares, initial=0), shares, sizes, strict=False)
        )
    ]
    for index, spec in specs.items():
        arrays[index] = spec.allocate()
    return Room(arrays, lambda: arrays)


def room_for_tree(into: Any, claim: _native.Posted, peer: str) -> Room:
    _require_form(claim, Form.TREE)
    with description.decoding(claim.note, peer) as fields:
        manifest = Manifest.from_json(fields)
        if sum(part.nbytes for part in manifest.parts) != claim.nbytes:
            raise ValueError("the tensors do not add up to the message")
    landing = Landing(manifest, None, into)
    return Room(landing.blocks()[0], landing.finish)


def _require_form(claim: _native.Posted, form: Form) -> None:
    if claim.form != form:
        verb = _VERBS.get(claim.form, "a later version of tensorferry")
        raise InvalidArgumentError(f"the next message is one for {verb}, not for {_VERBS[form]}")

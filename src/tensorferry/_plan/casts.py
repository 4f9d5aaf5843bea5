"""The conversions between float types that the native copy can make."""

import sys
from dataclasses import replace
from typing import Any

from tensorferry import _native
from tensorferry._buffers import Spec
from tensorferry._errors import InvalidArgumentError

TYPES = _native.cast_types()
LISTED = ", ".join(TYPES)


def code_for(source: Spec, target: Spec) -> int | None:
    """What ``copy_boxes`` takes: 0 for no cast. None if there is no such cast."""
    if source.dtype == target.dtype or source.holds_the_same_as(
        replace(target, shape=source.shape)
    ):
        return 0
    if source.dtype in TYPES and target.dtype in TYPES:
        return 1 + TYPES.index(source.dtype) * len(TYPES) + TYPES.index(target.dtype)
    return None


def float_spec(dtype: Any) -> Spec:
    """Check the ``dtype`` of a share."""
    if isinstance(dtype, str) and dtype not in TYPES:
        raise InvalidArgumentError(f"dtype is one of {LISTED}, not {dtype!r}")
    if isinstance(dtype, str) and (torch := sys.modules.get("torch")):
        dtype = getattr(torch, dtype, dtype)
    spec = Spec.of((), dtype)
    if spec.dtype not in TYPES:
        raise InvalidArgumentError(f"dtype is one of {LISTED}, not {spec.dtype}")
    return spec


def cast_to(spec: Spec, floats: Spec | None) -> Spec:
    """The spec that a tensor has once its floats are of the type of ``floats``."""
    if floats is None or spec.dtype not in TYPES or spec.dtype == floats.dtype:
        return spec
    return replace(spec, dtype=floats.dtype, itemsize=floats.itemsize)

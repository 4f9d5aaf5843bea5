"""ucxx moves memory as it lies, and tensorferry moves elements in C order."""

import dataclasses
from typing import Any

import numpy as np

from tensorferry._buffers import View, view_of


def is_fortran(view: View) -> bool:
    return _transposed(view).contiguous


def in_memory_order(buffer: Any) -> Any:
    """Return the transpose of a Fortran array, and any other buffer as it is."""
    kind = type(buffer)
    if kind is np.ndarray:
        return buffer.T if buffer.ndim > 1 and buffer.flags.fnc else buffer
    if kind in (bytes, bytearray, list, tuple) or (kind is memoryview and buffer.c_contiguous):
        return buffer
    view = view_of(buffer)
    return _transposed(view) if not view.contiguous and is_fortran(view) else view


def _transposed(view: View) -> View:
    spec = dataclasses.replace(view.spec, shape=view.shape[::-1])
    return dataclasses.replace(view, spec=spec, strides=view.strides[::-1])

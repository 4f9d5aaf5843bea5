"""ucxx's description of a buffer, which every verb takes in place of the buffer."""

from typing import Any

from tensorferry._buffers import view_of
from tensorferry.compat.ucxx._memory_order import is_fortran


class Array:
    def __init__(self, obj: Any) -> None:
        # The view keeps `ptr` valid.
        view = self._view = view_of(obj)
        self.obj = obj
        self.ptr = view.address
        self.readonly = view.readonly
        self.cuda = view.on_device
        self.itemsize = view.itemsize
        self.shape = view.shape
        self.strides = view.strides
        self.ndim = len(view.shape)
        self.nbytes = view.spec.nbytes
        self.c_contiguous = view.contiguous
        self.f_contiguous = is_fortran(view)
        self.contiguous = self.c_contiguous or self.f_contiguous


def asarray(obj: Any) -> Array:
    return obj if isinstance(obj, Array) else Array(obj)

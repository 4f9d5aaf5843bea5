"""A buffer as UCX gets it: one range of host memory that is sure to be mapped."""

import dataclasses
from typing import Any

import numpy as np

from tensorferry._buffers import Spec, copy, view_of
from tensorferry._errors import InvalidArgumentError


class Loan:
    """Keeps the memory alive. A device's memory or a raw address goes through a copy."""

    __slots__ = ("_stage", "_view", "address", "nbytes")

    def __init__(self, buffer: Any, writable: bool = False) -> None:
        view = self._view = view_of(buffer)
        self.nbytes = view.spec.nbytes
        if self.nbytes and not view.contiguous:
            raise InvalidArgumentError("ucxx's protocol takes only C-contiguous arrays")
        if writable and view.readonly:
            raise InvalidArgumentError("the buffer to receive into is read-only")
        self._stage = np.empty(self.nbytes, np.uint8) if view.raw or view.on_device else None
        self.address = view.address if self._stage is None else self._stage.ctypes.data
        if self._stage is not None and not writable:
            copy(self._stage, view)

    def deliver(self, nbytes: int) -> None:
        """Call it once that many bytes have been received."""
        if self._stage is not None:
            spec = Spec((nbytes,), "uint8", 1, device=self._view.device)
            copy(dataclasses.replace(self._view, spec=spec, strides=(1,)), self._stage[:nbytes])

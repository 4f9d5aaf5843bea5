"""The copies between a user's buffer and UCX, which cannot be stopped and so never gets it."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry._buffers import Spec, copy, view_of
from tensorferry._errors import InvalidArgumentError


class StagedBuffer:
    """A user's buffer, for as long as one call lasts."""

    __slots__ = ("_view", "nbytes")

    def __init__(self, buffer: Any, writable: bool = False) -> None:
        view = self._view = view_of(buffer)
        self.nbytes = view.spec.nbytes
        if self.nbytes and not view.contiguous:
            raise InvalidArgumentError("ucxx's protocol takes only C-contiguous arrays")
        if writable and view.readonly:
            raise InvalidArgumentError("the buffer to receive into is read-only")

    def stage(self) -> NDArray[np.uint8]:
        """A copy for UCX to send."""
        stage = np.empty(self.nbytes, np.uint8)
        if self.nbytes:
            copy(stage, self._view)
        return stage

    def deliver(self, stage: NDArray[np.uint8]) -> int:
        """Fill the start of the buffer with what UCX has received, and return its size."""
        if stage.nbytes:
            spec = Spec((stage.nbytes,), "uint8", 1, device=self._view.device)
            copy(dataclasses.replace(self._view, spec=spec, strides=(1,)), stage)
        return stage.nbytes

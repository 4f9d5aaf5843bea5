"""One object on its way to a consumer."""

import itertools
import threading
from typing import Any, NamedTuple

import torch

from tensorferry._buffers import view_of
from tensorferry._buffers.spec import private_bytes
from tensorferry._engine.remote import Remote
from tensorferry._errors import FerryError, TransferCancelledError, TransferTimeoutError
from tensorferry.integrations.ray import _packing
from tensorferry.integrations.ray._packing import PackedBuffer, Tensor
from tensorferry.integrations.ray._source import Source
from tensorferry.integrations.ray._state import ObjectMetadata, TransportState


class _Pull(NamedTuple):
    source: Source
    into: list[object]
    offsets: list[int]
    sizes: list[int]


class IncomingObject:
    """What cannot be mapped is pulled by a thread, so that no step of it holds up `cancel`.

    That thread writes only to memory of its own, never to the caller's targets.
    """

    def __init__(
        self,
        state: TransportState,
        name: str,
        metadata: ObjectMetadata,
        targets: list[Tensor] | None = None,
    ) -> None:
        self._state = state
        self._name = name
        self._metadata = metadata
        self._targets = targets
        self._pulls: list[_Pull] = []
        self._remote: Remote | None = None
        self._errors: list[Exception] = []
        self._ended = threading.Event()
        self._spans: dict[str, list[Tensor]] = {}
        try:
            for device, packed in metadata.packed_buffers.items():
                self._spans[device] = self._land(device, packed)
        except FerryError as error:
            self._fail(error)
        if self._pulls and not self._errors:
            threading.Thread(target=self._pull_all, name="ferry-ray-pull", daemon=True).start()
        else:
            self._ended.set()

    def wait(self, timeout: float | None = None) -> list[Tensor]:
        """Return the tensors. Running out of time cancels it, as Ctrl-C does."""
        try:
            if not self._ended.wait(timeout):
                self._fail(TransferTimeoutError(f"it had not arrived after {timeout:.3g} s"))
        finally:
            self.cancel()
        if self._errors:
            # Kept here, its traceback would hold the caller's refs until the next collection.
            raise self._errors.pop(0)
        described = list(zip(self._metadata.places, self._metadata.tensor_meta, strict=True))
        if self._targets is not None:
            return _packing.fill(list(self._targets), described, self._spans)
        return [
            _packing.put_together(place, shape, dtype, self._spans[place.device][place.span])
            for place, (shape, dtype) in described
        ]

    def cancel(self) -> None:
        if not self._ended.is_set():
            self._fail(TransferCancelledError("the transfer was aborted"))
        if self._remote:
            self._remote.close()

    def _fail(self, error: Exception) -> None:
        if isinstance(error, FerryError):
            error = type(error)(f"receiving Ray object {self._name} failed: {error}")
        self._errors.append(error)
        self._ended.set()

    def _land(self, origin: str, packed: PackedBuffer) -> list[Tensor]:
        """Return the spans, which a pull may have yet to fill."""
        device = self._device_for(origin)
        if (memory := self._state.at_hand(packed)) is not None:
            spans = packed.cut(memory)
            return spans if device.type == "cpu" else [span.to(device) for span in spans]
        assert isinstance(packed.contents, Source)
        if device.type == "cpu":
            memory = private_bytes(packed.nbytes)
            self._pulls.append(_Pull(packed.contents, [memory], [0], [len(memory)]))
            return packed.cut(memory)
        spans = [torch.empty(size, dtype=torch.uint8, device=device) for size in packed.sizes]
        # Viewed here, so that the pull follows the stream that they were allocated on.
        into: list[object] = [view_of(span) for span in spans]
        self._pulls.append(_Pull(packed.contents, into, packed.offsets, packed.sizes))
        return spans

    def _device_for(self, origin: str) -> Any:
        if origin == "cpu" or self._targets is None:
            return _packing.device_here(origin)
        places = zip(self._metadata.places, self._targets, strict=True)
        return next(target.device for place, target in places if place.device == origin)

    def _pull_all(self) -> None:
        try:
            for source, into, offsets, sizes in self._pulls:
                self._remote, notice = self._state.open(source)
                with self._remote as remote:
                    if self._ended.is_set():
                        return
                    starts = [0, *itertools.accumulate(sizes[:-1])]
                    route = remote.transport
                    remote.read_blocks(into, starts, offsets, sizes, notify=notice)
                self._state.count(route)
        except Exception as error:
            self._fail(error)
        self._ended.set()

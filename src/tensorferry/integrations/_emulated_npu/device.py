"""``torch.npu``. Operators finish before they return, so streams and events have nothing to do."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch

from tensorferry._buffers.emulated import device_count
from tensorferry.integrations._emulated_npu import selection
from tensorferry.integrations._emulated_npu.selection import current_device, set_device

__all__ = ["current_device", "device_count", "set_device"]


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def is_bf16_supported() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def init() -> None:
    pass


def empty_cache() -> None:
    pass


def synchronize(device: Any = None) -> None:
    selection.index_of(device)


def get_device_name(device: Any = None) -> str:
    selection.index_of(device)
    return "Emulated"


def get_amp_supported_dtype() -> list[Any]:
    """None, so that autocast warns and switches itself off."""
    return []


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    before = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


# Random numbers come from the CPU's generator.


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: Any = None) -> Any:
    return torch.get_rng_state()


def set_rng_state(state: Any, device: Any = None) -> None:
    torch.set_rng_state(state)


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._time: float | None = None

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        if self._time is None or end_event._time is None:
            raise RuntimeError("both events must be recorded before elapsed_time()")
        return (end_event._time - self._time) * 1000


class Stream:
    npu_stream = 0

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device = torch.device("npu", selection.index_of(device))

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


def current_stream(device: Any = None) -> Stream:
    return Stream(device)


default_stream = current_stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return device(None if stream is None else stream.device)

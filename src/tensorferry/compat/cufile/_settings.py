"""The values of the parameters, and what they mean for our file I/O."""

from enum import IntEnum
from typing import Any

from tensorferry import _native
from tensorferry.compat.cufile._enums import BoolConfigParameter as Switch
from tensorferry.compat.cufile._enums import SizeTConfigParameter as Size
from tensorferry.compat.cufile._enums import StringConfigParameter as Text

# By name, since members of different enums are equal where their numbers are.
_DEFAULTS: dict[str, int | str] = {
    Size.EXECUTION_MAX_IO_QUEUE_DEPTH.name: 128,
    Size.EXECUTION_MAX_IO_THREADS.name: 8,
    Size.EXECUTION_MIN_IO_THRESHOLD_SIZE_KB.name: 1024,
    Size.EXECUTION_MAX_REQUEST_PARALLELISM.name: 4,
    Size.PROPERTIES_MAX_DIRECT_IO_SIZE_KB.name: 16384,
    Size.PROPERTIES_MAX_DEVICE_CACHE_SIZE_KB.name: 131072,
    Size.PROPERTIES_PER_BUFFER_CACHE_SIZE_KB.name: 1024,
    Size.PROPERTIES_MAX_DEVICE_PINNED_MEM_SIZE_KB.name: (1 << 32) - 4,
    Size.PROPERTIES_IO_BATCHSIZE.name: 128,
    Size.POLLTHRESHOLD_SIZE_KB.name: 4,
    Size.PROPERTIES_BATCH_IO_TIMEOUT_MS.name: 5,
    Switch.PROPERTIES_ALLOW_COMPAT_MODE.name: True,
    Switch.EXECUTION_PARALLEL_IO.name: True,
    Switch.PREFER_IO_URING.name: True,
    Text.LOGGING_LEVEL.name: "WARN",
}


class Settings:
    def __init__(self) -> None:
        self._chosen: dict[str, int | str] = {}

    def set(self, parameter: IntEnum, value: int | str) -> None:
        self._chosen[parameter.name] = value

    def chosen(self, parameter: IntEnum) -> Any:
        """None unless it has been set."""
        return self._chosen.get(parameter.name)

    def value(self, parameter: IntEnum) -> Any:
        """None if it has no default either."""
        return self._chosen.get(parameter.name, _DEFAULTS.get(parameter.name))

    @property
    def batch_capacity(self) -> int:
        return self._within(Size.PROPERTIES_IO_BATCHSIZE, 1, 256)

    def disk_limits(self) -> _native.DiskLimits:
        limits = _native.DiskLimits()
        posix = self.value(Switch.PROPERTIES_POSIX_IO_MODE)
        limits.use_ring = self.value(Switch.PREFER_IO_URING) and not posix
        limits.ring_depth = self._within(Size.EXECUTION_MAX_IO_QUEUE_DEPTH, 1, 1024)
        limits.waiting_threads = self._within(Size.EXECUTION_MAX_IO_THREADS, 1, 256)
        most_hands = 64 if self.value(Switch.EXECUTION_PARALLEL_IO) else 1
        limits.threads_wanted = self._within(Size.EXECUTION_MAX_REQUEST_PARALLELISM, 1, most_hands)
        per_hand = self._within(Size.EXECUTION_MIN_IO_THRESHOLD_SIZE_KB, 4, 1 << 32)
        limits.bytes_per_thread = per_hand << 10
        limits.chunk_bytes = self._within(Size.PROPERTIES_MAX_DIRECT_IO_SIZE_KB, 64, 16384) << 10
        return limits

    def _within(self, parameter: Size, low: int, high: int) -> int:
        return max(low, min(int(self.value(parameter)), high))

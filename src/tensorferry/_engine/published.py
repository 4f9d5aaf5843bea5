"""The regions that an engine's peers find by address."""

import bisect
import threading

from tensorferry._engine.region import Region
from tensorferry._errors import InvalidArgumentError

# Where peers look up the region that takes an engine's own notifications. No memory is there.
INBOX_ADDRESS = 1 << 63


class PublishedRegions:
    """Keeps them apart, so that an address names one region."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._starts: list[int] = []
        self._regions: dict[int, Region] = {}  # By their start.
        self._start_of: dict[int, int] = {}  # By their id.

    def add(self, region: Region, address: int) -> None:
        end = address + region.nbytes
        if not address < end <= INBOX_ADDRESS:
            raise InvalidArgumentError("a published region needs at least one byte of memory")
        with self._lock:
            first = max(bisect.bisect_right(self._starts, address) - 1, 0)
            for start in self._starts[first : bisect.bisect_left(self._starts, end)]:
                other = self._regions[start]
                if other.closed:  # torch has moved its tensor.
                    self.remove(other._ticket._region)
                elif address < start + other.nbytes:
                    raise InvalidArgumentError(
                        f"{address:#x} to {end:#x} overlaps the registered memory at {start:#x}"
                    )
            region._native.publish(address)
            bisect.insort(self._starts, address)
            self._regions[address], self._start_of[region._ticket._region] = region, address

    def remove(self, region_id: int) -> None:
        if region_id in self._start_of:
            with self._lock:
                if (start := self._start_of.pop(region_id, None)) is not None:
                    del self._starts[bisect.bisect_left(self._starts, start)], self._regions[start]

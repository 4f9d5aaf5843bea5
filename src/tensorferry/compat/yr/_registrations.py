"""The address ranges that one ``TransferEngine`` serves."""

import bisect
from dataclasses import dataclass

import tensorferry as ferry
from tensorferry._buffers import at_address


@dataclass
class _Range:
    buffer: ferry.Buffer
    region: ferry.Region | None = None


class Registrations:
    """They outlive ``finalize``, and are served again by the next engine."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ranges: dict[int, _Range] = {}

    def add(self, engine: ferry.Engine, address: int, length: int) -> None:
        buffer = at_address(address, length)
        place = bisect.bisect_left(self._starts, address)
        for start in self._starts[max(place - 1, 0) : place + 1]:
            other = self._ranges[start].buffer
            if start < address + length and address < start + other.nbytes:
                raise ferry.InvalidArgumentError(f"{buffer} overlaps the registered {other}")
        self._ranges[address] = _Range(buffer, _serve(engine, buffer))
        self._starts.insert(place, address)

    def remove(self, address: int) -> bool:
        found = self._ranges.pop(address, None)
        if found is None:
            return False
        del self._starts[bisect.bisect_left(self._starts, address)]
        if found.region is not None:
            found.region.close()
        return True

    def serve_all(self, engine: ferry.Engine) -> None:
        for each in self._ranges.values():
            each.region = _serve(engine, each.buffer)


def _serve(engine: ferry.Engine, buffer: ferry.Buffer) -> ferry.Region:
    region = engine.register(buffer)
    engine._publish(region, buffer.address)
    return region

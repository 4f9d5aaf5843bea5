"""The address ranges that one ``TransferEngine`` serves."""

import tensorferry as ferry
from tensorferry._buffers import at_address


class Registrations:
    """They outlive ``finalize``, and are served again by the next engine."""

    def __init__(self) -> None:
        self._regions: dict[int, ferry.Region] = {}

    def add(self, engine: ferry.Engine, address: int, length: int) -> None:
        self._regions[address] = engine.publish(at_address(address, length))

    def remove(self, address: int) -> bool:
        region = self._regions.pop(address, None)
        if region is not None:
            region.close()
        return region is not None

    def serve_all(self, engine: ferry.Engine) -> None:
        for address, region in self._regions.items():
            self.add(engine, address, region.nbytes)

"""One end of a transfer of KV pages, written for the original and run on it or on the drop-in."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness.timing import median_seconds, repeating, warm_up

REGIONS, PAGES, PAGE_BYTES = 64, 4096, 16 << 10

Numbers = NDArray[np.int32]


class Side:
    def __init__(self, drop_in: bool = False) -> None:
        if drop_in:
            from tensorferry import compat

            compat.install()
        shape = (PAGES // REGIONS, PAGE_BYTES // 4)
        self.regions = [np.zeros(shape, np.int32) for _ in range(REGIONS)]
        self.pages = [page for region in self.regions for page in region]
        self.addresses = np.array([page.ctypes.data for page in self.pages], np.uint64)

    def expose(self) -> tuple[Any, NDArray[np.uint64]]:
        for number, page in enumerate(self.pages):
            page[:] = number + 1
        return self.invitation(), self.addresses

    def invitation(self) -> Any:
        raise NotImplementedError

    def connect(self, invitation: Any, addresses: NDArray[np.uint64]) -> None:
        raise NotImplementedError

    def reader(self, ours: Numbers, theirs: Numbers) -> Callable[[], None]:
        raise NotImplementedError

    def time(self, count: int, duration: float) -> float:
        """The seconds that it takes to read this many pages, in a random order on both sides."""
        random = np.random.default_rng(0)
        ours, theirs = (random.permutation(PAGES)[:count].astype(np.int32) for _ in range(2))
        for region in self.regions:
            region[:] = 0
        burst = repeating(self.reader(ours, theirs))
        seconds = median_seconds(burst, warm_up(burst), duration)
        if not all((self.pages[a] == b + 1).all() for a, b in zip(ours, theirs, strict=True)):
            raise ValueError("the pages are wrong")
        return seconds


class NixlSide(Side):
    def __init__(self, name: str, drop_in: bool) -> None:
        super().__init__(drop_in)
        import nixl

        # The reader polls for itself, and a progress thread would only compete with it.
        config = nixl.nixl_agent_config(enable_prog_thread=name == "owner")
        self._agent = nixl.nixl_agent(name, config)
        descs = [(region.ctypes.data, region.nbytes, 0, "") for region in self.regions]
        self._agent.register_memory(descs, "DRAM")

    def invitation(self) -> Any:
        return self._agent.get_agent_metadata()

    def connect(self, invitation: Any, addresses: NDArray[np.uint64]) -> None:
        sides = (("", self.addresses), (self._agent.add_remote_agent(invitation), addresses))
        self._local, self._remote = (
            self._agent.prep_xfer_dlist(
                name, [(at, PAGE_BYTES, 0) for at in starts.tolist()], "DRAM"
            )
            for name, starts in sides
        )

    def reader(self, ours: Numbers, theirs: Numbers) -> Callable[[], None]:
        agent = self._agent

        def read() -> None:
            request = agent.make_prepped_xfer("READ", self._local, ours, self._remote, theirs)
            state = agent.transfer(request)
            while state == "PROC":
                state = agent.check_xfer_state(request)
            request.release()

        return read


class MooncakeSide(Side):
    def __init__(self, name: str, drop_in: bool) -> None:
        super().__init__(drop_in)
        from mooncake.engine import TransferEngine

        self._engine = TransferEngine()
        _check(self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        for region in self.regions:
            _check(self._engine.register_memory(region.ctypes.data, region.nbytes))

    def invitation(self) -> Any:
        return f"127.0.0.1:{self._engine.get_rpc_port()}"

    def connect(self, invitation: Any, addresses: NDArray[np.uint64]) -> None:
        self._owner, self._theirs = invitation, addresses

    def reader(self, ours: Numbers, theirs: Numbers) -> Callable[[], None]:
        batch = (
            self.addresses[ours].tolist(),
            self._theirs[theirs].tolist(),
            [PAGE_BYTES] * len(ours),
        )
        return lambda: _check(self._engine.batch_transfer_sync_read(self._owner, *batch))


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"Mooncake returned status {status}")

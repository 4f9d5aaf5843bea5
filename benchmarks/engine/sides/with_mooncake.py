"""Mooncake's transfer engine over tcp, its only transport for host memory without RDMA."""

from importlib import metadata

from mooncake.engine import TransferEngine

from benchmarks.engine.sides.base import Side, ordinary_array, own_host
from benchmarks.engine.workloads import BLOCK_BYTES, Workload
from benchmarks.harness.timing import Burst, repeating


class MooncakeSide(Side):
    def __init__(self, nbytes: int) -> None:
        super().__init__(ordinary_array(nbytes))
        self._engine = TransferEngine()
        _check(self._engine.initialize(own_host(), "P2PHANDSHAKE", "tcp", ""))
        _check(self._engine.register_memory(self.buffer.ctypes.data, nbytes))

    def version(self) -> str:
        return metadata.version("mooncake-transfer-engine-non-cuda")

    def expose(self) -> tuple[str, int]:
        return f"{own_host()}:{self._engine.get_rpc_port()}", self.buffer.ctypes.data

    def connect(self, invitation: tuple[str, int]) -> None:
        self._owner, self._owner_address = invitation

    def burst(self, workload: Workload) -> Burst:
        engine, owner = self._engine, self._owner
        local, remote = self.buffer.ctypes.data, self._owner_address
        if not workload.scattered:
            return repeating(
                lambda: _check(engine.transfer_sync_read(owner, local, remote, workload.nbytes))
            )

        local_blocks, remote_blocks = workload.block_numbers(self.buffer.nbytes)

        def read_batch() -> None:
            destinations = (local + local_blocks * BLOCK_BYTES).tolist()
            sources = (remote + remote_blocks * BLOCK_BYTES).tolist()
            lengths = [BLOCK_BYTES] * len(sources)
            _check(engine.batch_transfer_sync_read(owner, destinations, sources, lengths))

        return repeating(read_batch)


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"Mooncake returned status {status}")

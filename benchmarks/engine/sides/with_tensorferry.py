"""tensorferry, through its public API and with its default settings."""

from functools import partial
from importlib import metadata

import numpy as np

import tensorferry as ferry
from benchmarks.engine.sides.base import Side, ordinary_array, own_host
from benchmarks.engine.workloads import BLOCK_BYTES, Workload
from benchmarks.harness.timing import Burst, repeating


class TensorferrySide(Side):
    def __init__(self, nbytes: int, engine_memory: bool, transports: list[str] | None) -> None:
        self._engine = ferry.Engine(f"{own_host()}:0", transports=transports)
        super().__init__(
            self._engine.empty((nbytes,), np.uint8) if engine_memory else ordinary_array(nbytes)
        )

    def version(self) -> str:
        return metadata.version("tensorferry")

    def expose(self) -> str:
        return str(self._engine.register(self.buffer, writable=True).ticket)

    def connect(self, invitation: str) -> None:
        self._remote = self._engine.open(invitation)

    def transport(self) -> str:
        return self._remote.transport + " in TLS" * self._remote.encrypted

    def burst(self, workload: Workload) -> Burst:
        remote, buffer = self._remote, self.buffer
        if not workload.scattered:
            view = buffer[: workload.nbytes]
            return repeating(
                partial(remote.write, view) if workload.write else partial(remote.read, view)
            )

        move_blocks = remote.write_blocks if workload.write else remote.read_blocks
        local_blocks, remote_blocks = workload.block_numbers(buffer.nbytes)

        def move_batch() -> None:
            move_blocks(
                buffer, local_blocks * BLOCK_BYTES, remote_blocks * BLOCK_BYTES, BLOCK_BYTES
            )

        return repeating(move_batch)

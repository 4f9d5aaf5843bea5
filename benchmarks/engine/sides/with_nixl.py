"""NIXL over its UCX backend, with descriptor lists prepared once."""

from importlib import metadata
from typing import Any

import nixl
import numpy as np

from benchmarks.engine.sides.base import Side, ordinary_array
from benchmarks.engine.workloads import BLOCK_BYTES, Workload
from benchmarks.harness.timing import Burst, repeating


class NixlSide(Side):
    def __init__(self, nbytes: int) -> None:
        super().__init__(ordinary_array(nbytes))

    def version(self) -> str:
        return metadata.version("nixl")

    def expose(self) -> tuple[bytes, int]:
        self._start_agent("owner", progress_thread=True)
        return self._agent.get_agent_metadata(), self.buffer.ctypes.data

    def connect(self, invitation: tuple[bytes, int]) -> None:
        # The initiator polls for itself, and a progress thread would only compete with it.
        self._start_agent("initiator", progress_thread=False)
        owner_metadata, self._owner_address = invitation
        self._owner = self._agent.add_remote_agent(owner_metadata)

    def burst(self, workload: Workload) -> Burst:
        if workload.scattered:
            length, count = BLOCK_BYTES, self.buffer.nbytes // BLOCK_BYTES
            local_indices, remote_indices = workload.block_numbers(self.buffer.nbytes)
        else:
            length, count = workload.nbytes, 1
            local_indices = remote_indices = np.zeros(1, np.int64)
        local = self._prepare("", self.buffer.ctypes.data, length, count)
        remote = self._prepare(self._owner, self._owner_address, length, count)
        # NIXL takes int32 indices, so a user keeps block numbers in that type.
        blocks = (local, local_indices.astype(np.int32), remote, remote_indices.astype(np.int32))
        agent = self._agent

        def post(request: Any) -> None:
            state = agent.transfer(request)
            while state == "PROC":
                state = agent.check_xfer_state(request)
            if state != "DONE":
                raise RuntimeError(f"a NIXL read ended in state {state}")

        def read() -> None:
            request = agent.make_prepped_xfer("READ", *blocks)
            post(request)
            request.release()

        if not workload.reposted:
            return repeating(read)

        def repost(count: int) -> None:
            request = agent.make_prepped_xfer("READ", *blocks)
            for _ in range(count):
                post(request)
            request.release()

        return repost

    def _start_agent(self, name: str, *, progress_thread: bool) -> None:
        config = nixl.nixl_agent_config(enable_prog_thread=progress_thread)
        self._agent = nixl.nixl_agent(name, config)
        self._agent.register_memory([(self.buffer.ctypes.data, self.buffer.nbytes, 0, "")], "DRAM")

    def _prepare(self, agent_name: str, address: int, length: int, count: int) -> Any:
        descriptors = [(address + index * length, length, 0) for index in range(count)]
        return self._agent.prep_xfer_dlist(agent_name, descriptors, "DRAM")

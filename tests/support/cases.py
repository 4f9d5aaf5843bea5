"""The transports and kinds of memory that the conformance suite runs over.

To add a transport, append a `Case` to `CASES`. To add a kind of memory, subclass `HeapMemory` and
append one `Case` for each transport that carries it. A test marked `needs(name=value)` runs only
for the cases that declare that capability.
"""

import os
from dataclasses import dataclass, field

import numpy as np

from tensorferry import DeviceArray, UnavailableError, _ucx
from tensorferry._buffers import copy
from tensorferry._engine.transports import TRANSPORTS
from tests.support.device_arrays import Array
from tests.support.drivers import DRIVERS, REAL_GPU, driver_of


class HeapMemory:
    """Ordinary NumPy arrays."""

    def allocate(self, engine, shape, dtype):
        return np.empty(shape, dtype)

    def holding(self, engine, values):
        buffer = self.allocate(engine, values.shape, values.dtype)
        self.store(buffer, values)
        return buffer

    def missing(self):
        return None

    def prepare(self):
        """Called in each process before its engine is made."""

    def load(self, buffer):
        """The buffer's values as a NumPy array, which may be a view."""
        return buffer

    def store(self, buffer, values):
        buffer[...] = values


class MappableMemory(HeapMemory):
    """Arrays from `engine.empty`."""

    def allocate(self, engine, shape, dtype):
        return engine.empty(shape, dtype)


class DeviceMemory(HeapMemory):
    """Arrays on a device, whose first values are still queued on its default stream."""

    def __init__(self, kind):
        self.kind = kind

    def allocate(self, engine, shape, dtype):
        return Array.empty(self.kind, shape, dtype)

    def holding(self, engine, values):
        return Array.of(self.kind, values)

    def missing(self):
        return DRIVERS[self.kind].missing()

    def prepare(self):
        driver_of(self.kind)

    def load(self, buffer):
        return buffer if isinstance(buffer, np.ndarray) else buffer.to_numpy()

    def store(self, buffer, values):
        if isinstance(buffer, DeviceArray):
            return copy(buffer, np.broadcast_to(np.asarray(values, buffer.dtype), buffer.shape))
        buffer[...] = values


@dataclass(frozen=True)
class Case:
    name: str
    # The only transport that the engines may use; None leaves the choice to them.
    transport: str | None
    memory: HeapMemory
    # Reads wait for a thread of the owner, so freezing the owner stalls them.
    reads_need_owner: bool = True
    # Any range of host addresses can be registered, whoever allocated it.
    serves_any_address: bool = True
    # The CPU can touch the buffers, and a forked child can make new ones.
    on_host: bool = True
    # The engine's port is the only one that the process listens on.
    one_port: bool = True
    # A child that is forked while the transport is in use holds none of its descriptors, and can
    # use it through a new engine.
    survives_fork: bool = True
    # Shared memory includes System V segments, which are marked for removal.
    system_v: bool = False
    # Engines and listeners seem to be on another host, so their tcp is encrypted.
    encrypted: bool = False
    # Set in each process that starts a site, and left set.
    environment: dict[str, str] = field(default_factory=dict, hash=False)

    def missing(self):
        """Why the case cannot run on this host, or None."""
        if self.transport and self.transport not in TRANSPORTS:
            return f"this build has no {self.transport}: `make test-sanitized` builds it in"
        try:
            if self.transport == "ucx":
                _ucx.load()
        except UnavailableError as error:
            return str(error)
        return self.memory.missing()


def on_device(kind, transport, **capabilities):
    return Case(f"{kind}-{transport}", transport, DeviceMemory(kind), on_host=False, **capabilities)


def over_ucx(name, choice, **capabilities):
    environment = {"UCX_TLS": choice}
    return Case(
        name, "ucx", HeapMemory(), survives_fork=False, environment=environment, **capabilities
    )


CASES = [
    Case("mapped", "mapped", MappableMemory(), reads_need_owner=False, serves_any_address=False),
    Case("cma", "cma", HeapMemory(), reads_need_owner=False),
    Case("procmem", "procmem", HeapMemory(), reads_need_owner=False),
    Case("ring", "ring", HeapMemory()),
    Case("tcp", "tcp", HeapMemory()),
    Case("tls", "tcp", HeapMemory(), encrypted=True),
    over_ucx("ucx-tcp", "tcp", one_port=False),
    over_ucx("ucx-shm", "sm", system_v=True),
    on_device("cuda", "mapped", reads_need_owner=False, serves_any_address=False),
    on_device("cuda", "tcp"),
    on_device("npu", "mapped", reads_need_owner=False, serves_any_address=False),
    on_device("npu", "ring"),
]

# See verbs.py.
if os.environ.get("TEST_RDMA"):
    CASES = [
        Case("rdma", "rdma", HeapMemory(), reads_need_owner=False),
        Case("rdma-tls", "rdma", MappableMemory(), reads_need_owner=False, encrypted=True),
        on_device("cuda", "rdma", reads_need_owner=False),
    ][: 3 if os.environ["TEST_RDMA"] == "double" or REAL_GPU else 1]

AUTOMATIC = Case("automatic", None, HeapMemory(), reads_need_owner=False)

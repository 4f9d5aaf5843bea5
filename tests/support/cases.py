"""The transports and kinds of memory that the conformance suite runs over.

To add a transport, append a `Case` to `CASES`. To add a kind of memory, subclass `HeapMemory` and
append one `Case` for each transport that carries it. A test marked `needs(name=value)` runs only
for the cases that declare that capability.
"""

from dataclasses import dataclass

import numpy as np


class HeapMemory:
    """Ordinary NumPy arrays."""

    def allocate(self, engine, shape, dtype):
        return np.empty(shape, dtype)

    def load(self, buffer):
        """The buffer's values as a NumPy array, which may be a view."""
        return buffer

    def store(self, buffer, values):
        buffer[...] = values


class MappableMemory(HeapMemory):
    """Arrays from `engine.empty`."""

    def allocate(self, engine, shape, dtype):
        return engine.empty(shape, dtype)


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
    # Buffers are NumPy arrays, so every NumPy view of one is a buffer too.
    numpy_views: bool = True


CASES = [
    Case("mapped", "mapped", MappableMemory(), reads_need_owner=False, serves_any_address=False),
    Case("cma", "cma", HeapMemory(), reads_need_owner=False),
    Case("ring", "ring", HeapMemory()),
    Case("tcp", "tcp", HeapMemory()),
]

AUTOMATIC = Case("automatic", None, HeapMemory(), reads_need_owner=False)

"""One end of a test, in the test's own process or in a child."""

import os

import numpy as np

import tensorferry as ferry
from tests.support.data import BIG, MARK, SMALL, assert_same, pattern
from tests.support.timing import Loop

# A connection to it comes from 127.0.0.1, and so counts as one between two hosts.
FAR_ADDRESS = "127.0.0.2:0"


class FarEngine(ferry.Engine):
    """An engine that listens at `FAR_ADDRESS` by default."""

    def __init__(self, address=FAR_ADDRESS, **options):
        super().__init__(address, **options)

    def listen(self, handler, address=FAR_ADDRESS, **options):
        return super().listen(handler, address, **options)

    def listen_blocking(self, address=FAR_ADDRESS, **options):
        return super().listen_blocking(address, **options)


class Site:
    """An engine, and buffers in the kind of memory under test.

    Functions that run in a child keep their state as further attributes of its site.
    """

    engine = None
    pipe = None  # In a child, the descriptor of its pipe to the test.

    def start(self, case, **options):
        if case.transport is not None:
            options.setdefault("transports", [case.transport])
        self.case = case
        os.environ.update(case.environment)
        case.memory.prepare()
        self.engine = (FarEngine if case.encrypted else ferry.Engine)(**options)
        return self.engine.address

    def stop(self):
        if self.engine is not None:
            self.engine.abort()
        vars(self).clear()

    def array(self, values):
        """A new buffer that holds `values`."""
        return self.case.memory.holding(self.engine, values)

    def filled(self, nbytes, seed=0):
        return self.array(pattern(nbytes, seed))

    def blank(self, nbytes):
        """A new buffer full of MARK."""
        return self.array(np.broadcast_to(np.uint8(MARK), nbytes))

    def load(self, buffer):
        return self.case.memory.load(buffer)

    def store(self, buffer, values):
        self.case.memory.store(buffer, values)

    def expect(self, buffer, values):
        __tracebackhide__ = True
        assert_same(self.load(buffer), values)

    def serve(self, nbytes=SMALL, seed=0, writable=True):
        """Register a new buffer that holds a pattern, as `self.served`, and return its ticket."""
        self.served = self.filled(nbytes, seed)
        self.region = self.engine.register(self.served, writable=writable)
        return self.region.ticket

    def revoke(self):
        """Close the region and at once put the memory to another use."""
        self.region.close()
        self.store(self.served, MARK)

    def connect(self, ticket):
        self.remote = self.engine.open(ticket)

    def check_round_trip(self, remote, seed=99):
        """Write through `remote` and read the bytes back, a few and then many."""
        for nbytes in sorted({min(remote.nbytes, size) for size in (SMALL, BIG)}):
            values = pattern(nbytes, seed + nbytes)
            remote.write(self.array(values))
            self.expect(remote.read(self.blank(nbytes)), values)

    def keep_moving(self, ticket, verb, seed=0):
        """Read or write the whole region without pause, in `self.loop`.

        Whatever then happens to either process almost surely happens in mid-transfer. A read that
        succeeds with MARK in its result ends the loop with an AssertionError.
        """
        remote = self.engine.open(ticket)
        buffer = self.filled(remote.nbytes, seed)

        def read():
            remote.read(buffer)
            # A sample, so that the loop spends its time in the engine.
            if (self.load(buffer)[::-4093] == MARK).any():
                raise AssertionError("a read succeeded with bytes stored after close()")

        self.loop = Loop(read if verb == "read" else lambda: remote.write(buffer))
        self.loop.advance()

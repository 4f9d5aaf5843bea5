"""The side of a member that serves: it replaces regions, updates a share and checks arrivals."""

import collections
import mmap
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tensorferry as ferry
from tests.soak import model
from tests.support import SANITIZED, KiB, MiB, assert_same

BODY_SIZES = [64 * KiB + 1, 300 * KiB, MiB + 7, 5 * MiB + 13]
QUARANTINED = 3


@dataclass
class Served:
    array: np.ndarray
    region: ferry.Region
    start: int
    # Takes the memory away from under the open region.
    snatch: Callable[[], None] | None


def map_a_file(nbytes):
    """An array, and the call that empties its file."""
    file = open(os.memfd_create("soak"), "r+b")  # noqa: SIM115
    file.truncate(nbytes)

    def shrink():
        with file:
            file.truncate(0)

    return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8), shrink


class Owner:
    def __init__(self, member, dice):
        self._member, self._engine, self._dice = member, member.engine, dice
        self._served = {}  # By the name of the client.
        self._closed = collections.deque()
        self._tree = {name: values.copy() for name, values in model.tensors_of(0).items()}
        self._share = self._engine.share(self._tree)
        self.counts = collections.Counter()

    def step(self):
        time.sleep(0.02)
        self._check_notifications()
        clients = self._member.living_peers()
        leaving = [
            name for name in self._served if name not in clients or self._dice.random() < 0.03
        ]
        retired = [self._served.pop(name) for name in leaving]
        arriving = [name for name in clients if name not in self._served]
        self._served |= {name: self._serve() for name in arriving}
        # First, so that a client that finds its ticket stale finds it withdrawn too.
        if retired or arriving or not self.counts["updates"]:
            self._publish()
        for served in retired:
            self._retire(served)
        self._update()
        if not SANITIZED and self._dice.random() < 0.01:
            self._lend_to_a_child()

    def close(self):
        for served in self._served.values():
            self._retire(served)
        self._share.close()
        self._check_notifications()
        for array in self._closed:
            model.assert_private(array)

    def _serve(self):
        dice = self._dice
        nbytes, start = dice.choice(BODY_SIZES) + model.JOURNAL_BYTES, dice.randrange(MiB)
        allocate, snatch = dice.choice([np.empty, self._engine.empty]), None
        kind = dice.random()
        if nbytes < MiB and kind < 0.3:
            array = buffer = allocate((nbytes, 2), np.uint8)[:, 1]
        elif kind > 0.85:
            array, snatch = map_a_file(nbytes)
            buffer = array
        elif kind > 0.6 and self._member.torch:
            buffer = self._member.torch.empty(nbytes, dtype=self._member.torch.uint8)
            array, snatch = buffer.numpy(), buffer.share_memory_
        else:
            array = buffer = allocate(nbytes, np.uint8)
        array[:] = model.cut(start, nbytes)
        return Served(array, self._engine.register(buffer, writable=True), start, snatch)

    def _retire(self, served):
        if served.snatch:
            served.snatch()
            time.sleep(0.005)
            served.region.close()
            self.counts["regions that lost their memory"] += 1
            return
        served.region.close()
        served.array[:] = model.PRIVATE
        self.counts["region closes"] += 1
        self._closed.append(served.array)
        if len(self._closed) > QUARANTINED:
            model.assert_private(self._closed.popleft())

    def _lend_to_a_child(self):
        """A forked child keeps the values of an array that its parent has dropped."""
        lent, (go, tell) = self._engine.empty(KiB, np.uint8), os.pipe()
        lent[:] = 1
        if (child := os.fork()) == 0:
            os.close(tell)
            os.read(go, 1)
            os._exit(int((lent != 1).any()))
        del lent
        self._engine.empty(KiB, np.uint8)[:] = model.PRIVATE
        os.write(tell, b".")
        os.close(go), os.close(tell)
        assert os.waitpid(child, 0)[1] == 0, "bytes differ in the array of a forked child"
        self.counts["forks"] += 1

    def _publish(self):
        regions = {
            name: [str(each.region.ticket), each.start] for name, each in self._served.items()
        }
        self._member.publish(regions=regions, share=str(self._share.ticket))

    def _update(self):
        with self._share.update():
            for name, values in model.tensors_of(self._share.version + 1).items():
                self._tree[name][:] = values
        self.counts["updates"] += 1

    def _check_notifications(self):
        arrays = {served.region: served.array for served in self._served.values()}
        for note in self._engine.notifications():
            if note.region is not None:
                assert note.region in arrays, "a notification names a closed region"
                journal = arrays[note.region][-model.JOURNAL_BYTES :].reshape(model.SLOTS, -1)
                assert_same(journal[note.payload[0]], model.slot_contents(note.payload[0]))

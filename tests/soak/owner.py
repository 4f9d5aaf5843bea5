"""The side of a member that serves: it replaces regions, updates a share and checks arrivals."""

import collections
import time
from dataclasses import dataclass

import numpy as np

import tensorferry as ferry
from tests.soak import model
from tests.support import MARK, KiB, MiB, assert_marked, assert_same

BODY_SIZES = [64 * KiB + 1, 300 * KiB, MiB + 7, 5 * MiB + 13]
QUARANTINED = 3


@dataclass
class Served:
    array: np.ndarray
    region: ferry.Region
    start: int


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

    def close(self):
        for served in self._served.values():
            self._retire(served)
        self._share.close()
        self._check_notifications()
        for array in self._closed:
            assert_marked(array)

    def _serve(self):
        dice = self._dice
        nbytes, start = dice.choice(BODY_SIZES) + model.JOURNAL_BYTES, dice.randrange(MiB)
        allocate = dice.choice([np.empty, self._engine.empty])
        if nbytes < MiB and dice.random() < 0.3:
            array = allocate((nbytes, 2), np.uint8)[:, 1]
        else:
            array = allocate(nbytes, np.uint8)
        array[:] = model.cut(start, nbytes)
        return Served(array, self._engine.register(array, writable=True), start)

    def _retire(self, served):
        served.region.close()
        served.array[:] = MARK
        self.counts["region closes"] += 1
        self._closed.append(served.array)
        if len(self._closed) > QUARANTINED:
            assert_marked(self._closed.popleft())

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

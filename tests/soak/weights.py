"""A sharded trainer and its replicas on two hosts, all mistreated while versions advance."""

import collections
import contextlib
import itertools
import os
import random
import time

import numpy as np

import tensorferry as ferry
from tests.soak import driver, model
from tests.support import AUTOMATIC, Child, KiB, Loop, assert_same
from tests.support.hosts import IPV4, launcher

RANKS, REPLICAS = 2, 4
SHAPE = (96, 32 * KiB)
# The columns that each replica has. Some are equal, and some overlap.
COLUMNS = [slice(None), slice(0, 20 * KiB), slice(12 * KiB, None), slice(None)]
URL = f"ferry://{IPV4[0]}:7100/soak"
# A stamp is the trainer's generation and the version. Each generation counts from 0 again.
GENERATION = 1_000_000


def weights_of(stamp):
    return model.cut(stamp * 7919 % (4 << 20), SHAPE[0] * SHAPE[1]).reshape(SHAPE)


def train(site, rank, generation, folder):
    import torch.distributed as dist

    def tree():
        own = weights_of(stamps[0])[rank * rows : (rank + 1) * rows]
        return {"w": ferry.Slice(own, (rank * rows, 0), SHAPE), "stamp": stamps[0]}

    def step():
        time.sleep(0.01)
        with share.update():
            stamps[0] += 1

    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    store = f"file://{folder}/store-{generation}"
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    stamps, rows = [generation * GENERATION], SHAPE[0] // RANKS
    share = site.engine.share(tree, name="soak", group=dist.group.WORLD)
    site.loop = Loop(step)


def follow(site, seat, seed):
    def step():
        timeout = dice.choice([0.05, 5])
        try:
            if dice.random() < 0.5:
                version = subscription.sync(newer=True, timeout=timeout)
            else:
                waiting = subscription.start_prefetch(newer=True, timeout=timeout)
                if dice.random() < 0.2:
                    time.sleep(dice.uniform(0, 0.01))
                    waiting.cancel()
                version = waiting.wait().commit()
            assert into["stamp"] % GENERATION == version
            site.counts["syncs"] += 1
        except (
            ferry.PeerLostError,
            ferry.StaleTicketError,
            ferry.TransferTimeoutError,
            ferry.TransferCancelledError,
        ):
            site.counts["syncs that failed"] += 1
        assert subscription.version in (None, into["stamp"] % GENERATION)
        assert_same(part, weights_of(into["stamp"])[:, COLUMNS[seat]])

    dice, part = random.Random(seed), np.array(weights_of(0)[:, COLUMNS[seat]])
    into = site.into = {"w": ferry.Slice(part, (0, COLUMNS[seat].start or 0)), "stamp": 0}
    subscription = site.engine.subscribe(URL, into=into)
    site.counts, site.loop = collections.Counter(), Loop(step)


def catch_up(site, generation):
    """Raise what the replica has raised, or if it gets no further version of that trainer."""
    goal, deadline = site.counts["syncs"] + 2, time.monotonic() + 40
    while site.counts["syncs"] < goal or site.into["stamp"] // GENERATION != generation:
        assert time.monotonic() < deadline, "a replica is stuck"
        site.loop.advance(1)
    rows = site.engine.stats()["operations"]
    relayed = sum(row["count"] for row in rows if row["operation"] == "serve_read")
    return site.counts + collections.Counter({"reads from relays": relayed})


class WeightsSoak(contextlib.ExitStack):
    def __init__(self, hosts, folder, seed):
        super().__init__()
        self._hosts, self._folder, self._dice = hosts, folder, random.Random(seed)
        self._generation, self._ranks, self._replicas, self._counts = 0, [], {}, {}
        self.faults = collections.Counter()
        self.callback(lambda: [child.discard() for child in self._children])

    @property
    def counts(self):
        return sum(self._counts.values(), collections.Counter())

    @property
    def _children(self):
        return [*self._ranks, *self._replicas.values()]

    def run(self, seconds):
        for seat in range(REPLICAS):
            self._start_replica(seat)
        self._start_trainer()
        faults = [self._kill_a_rank, *[self._kill_a_replica, self._freeze, self._partition] * 3]
        self._dice.shuffle(faults)
        deadline = time.monotonic() + seconds
        for fault in itertools.cycle(faults):
            time.sleep(self._dice.uniform(0.1, 0.6))
            for child in self._replicas.values():
                self._counts[child] = child.call(catch_up, self._generation)
            for rank in self._ranks:
                rank.call(lambda site: site.loop.advance())
            if time.monotonic() > deadline and len(self.faults) == len(set(faults)):
                break
            fault()

    def _start_trainer(self):
        self._generation += 1
        self._ranks = [Child(launcher(self._hosts[rank])) for rank in range(RANKS)]
        for rank, child in enumerate(self._ranks):
            child.start(AUTOMATIC, address=f"{IPV4[rank]}:7100")
            child.begin(train, rank, self._generation, self._folder)
        for child in self._ranks:
            child.result()

    def _start_replica(self, seat):
        child = self._replicas[seat] = Child(launcher(self._hosts[seat % 2]))
        child.start(AUTOMATIC, address=f"{IPV4[seat % 2]}:{7200 + seat}")
        child.call(follow, seat, self._dice.random())

    def _kill_a_rank(self):
        def notice(site):
            try:
                site.loop.join(20)
            except ferry.PeerLostError:
                return True

        victim, survivor = self._dice.sample(self._ranks, 2)
        victim.discard()
        assert survivor.call(notice)
        survivor.discard()
        self._start_trainer()
        self.faults["kills of a rank"] += 1

    def _kill_a_replica(self):
        seat = self._dice.randrange(REPLICAS)
        self._replicas[seat].discard()
        self._start_replica(seat)
        self.faults["kills of a replica"] += 1

    def _freeze(self):
        with self._dice.choice(self._children).frozen():
            time.sleep(self._dice.choice([0.1, 0.4, 2.5]))
        self.faults["freezes"] += 1

    def _partition(self):
        driver.partition(self._hosts, self._dice.randrange(2), self._dice.choice([0.1, 0.4, 2.5]))
        self.faults["partitions"] += 1

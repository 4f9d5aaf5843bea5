"""Runs four members on two hosts, and mistreats them."""

import collections
import contextlib
import ctypes
import gc
import itertools
import random
import time

from tests.soak import member, model
from tests.soak.plants import PLANTS
from tests.support import AUTOMATIC, Child, MiB, eventually, usage
from tests.support.hosts import IPV4, ip, launcher
from tests.support.resources import heap_bytes

# These are never killed, so that their resources show a trend. One is on each host.
VETERANS = (0, 1)
# A link has up to five connections, and a member has one each way with each of the others.
MOST_CONNECTIONS = 5 * 2 * (member.SEATS - 1)
# Copying threads start on first use, and connections have buffers. A local neighbour, who may not
# have connected since it was killed, brings two rings and a table.
SLACK = {
    "descriptors": 2,
    "threads": 8,
    "shared_mappings": 3,
    "heap_bytes": 4 * MiB,
    "private_bytes": 64 * MiB,
}
NOBODY = "02:00:00:00:00:01"


def leave(site):
    del site.member
    gc.collect()  # Its neighbours keep its arrays mapped for as long as those exist.


def at_rest(site):
    """The process's usage, without what its present connections take."""
    ctypes.CDLL(None).malloc_trim(0)  # It keeps what was freed, up to the busiest moment's need.
    connections, held = site.engine.stats()["connections"], usage()
    assert connections <= MOST_CONNECTIONS
    return {**vars(held), "descriptors": held.descriptors - connections, "heap_bytes": heap_bytes()}


def partition(hosts, side, seconds):
    """One host's packets vanish, and neither host is told."""
    host, other = ("-n", hosts[side], "neighbour"), (IPV4[1 - side], "dev", "wire")
    ip(*host, "replace", *other, "lladdr", NOBODY, "nud", "permanent")
    time.sleep(seconds)
    ip(*host, "delete", *other)


class Soak(contextlib.ExitStack):
    def __init__(self, hosts, folder, seed, plant=None):
        super().__init__()
        self._hosts, self._folder, self._seed, self._plant = hosts, folder, seed, plant
        self._dice = random.Random(seed)
        self._serial = itertools.count()
        self._children, self._names, self._counts = {}, {}, {}
        self.faults = collections.Counter()
        self.callback(lambda: [child.discard() for child in self._children.values()])

    @property
    def counts(self):
        return sum(self._counts.values(), collections.Counter())

    def run(self, seconds, operations=None):
        """Warm up, and go on for `seconds` in all or until there have been enough operations.

        Returns what each veteran held at rest, after the warm-up and at the end.
        """
        self._children = {seat: self._spawn(seat) for seat in range(member.SEATS)}
        for seat, child in self._children.items():
            self._start(seat, child)
        self._act(seconds / 5, operations and operations // 5)
        before = self._measure()
        self._act(seconds * 4 / 5, operations)
        after = self._measure(before)
        for child in self._children.values():
            assert child.exit() == 0, child.stderr()
        return before, after

    def _spawn(self, seat):
        return Child(launcher(self._hosts[seat % 2]))

    def _start(self, seat, child):
        # The same port each time, so that old tickets lead to the new member.
        child.start(AUTOMATIC, address=f"{IPV4[seat % 2]}:{7000 + seat}")
        if self._plant:
            child.call(PLANTS[self._plant])

    def _join(self, seat):
        name = self._names[seat] = f"member-{next(self._serial)}"
        # Importing torch takes seconds, so only a member that is never restarted does.
        with_torch = seat == VETERANS[0]
        self._children[seat].call(member.join, self._directory, seat, name, self._seed, with_torch)

    def _act(self, seconds, operations):
        folder = self._folder / str(next(self._serial))
        folder.mkdir()
        self._directory = model.Directory(folder)
        for seat in self._children:
            self._join(seat)
        deadline = time.monotonic() + seconds
        faults = [self._kill, self._freeze, self._partition]
        self._dice.shuffle(faults)
        for fault in itertools.cycle(faults):
            time.sleep(self._dice.uniform(0.2, 1.2))
            self._check(rounds=1)
            over = time.monotonic() > deadline or (operations and self.counts.total() >= operations)
            if over and len(self.faults) == len(faults):
                break
            fault()
        self._everywhere(lambda site: site.member.stop_using())
        self._everywhere(lambda site: site.member.stop_serving())
        self._check(rounds=0)
        self._everywhere(leave)

    def _everywhere(self, function, *arguments):
        for child in self._children.values():
            child.begin(function, *arguments)
        return {seat: child.result(2 * 60) for seat, child in self._children.items()}

    def _check(self, rounds):
        found = self._everywhere(lambda site, rounds: site.member.check(rounds), rounds)
        self._counts |= {self._names[seat]: counts for seat, counts in found.items()}

    def _kill(self):
        seat = self._dice.choice([seat for seat in self._children if seat not in VETERANS])
        victim, self._children[seat] = self._children[seat], self._spawn(seat)
        self._directory.announce_death(self._names[seat])
        victim.discard()
        self._start(seat, self._children[seat])
        self._join(seat)
        self.faults["kills"] += 1

    def _freeze(self):
        with self._dice.choice(list(self._children.values())).frozen():
            time.sleep(self._dice.uniform(0.05, 0.4))
        self.faults["freezes"] += 1

    def _partition(self):
        partition(self._hosts, self._dice.randrange(2), self._dice.uniform(0.05, 0.4))
        self.faults["partitions"] += 1

    def _measure(self, before=None):
        held = {}

        def settled():
            held.update({seat: self._children[seat].call(at_rest) for seat in VETERANS})
            return not any(grown(before[seat], held[seat]) for seat in VETERANS if before)

        # Mappings are given up by timers.
        time.sleep(1.1)
        with contextlib.suppress(AssertionError):
            eventually(settled)
        assert settled(), f"resources grew from {before} to {held}"
        return held


def grown(before, after):
    return any(after[what] > before[what] + allowed for what, allowed in SLACK.items())

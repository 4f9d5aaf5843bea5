"""One process of a soak. The functions run in a `Child`, on its site."""

import collections
import random

from tests.soak import model
from tests.soak.client import Client
from tests.soak.owner import Owner
from tests.support import Loop

SEATS = 4


class Member:
    """Serves each of the others and uses each of them, in threads of its own."""

    def __init__(self, engine, directory, seat, name, seed):
        self.engine, self.directory, self.seat, self.name = engine, directory, seat, name
        self.mappable_pool = engine.empty(model.POOL.shape, model.POOL.dtype)
        self.mappable_pool[:] = model.POOL
        self._others = [other for other in range(SEATS) if other != seat]
        self._users = [
            Client(self, random.Random(f"{seed}-{name}-{other}"), other) for other in self._others
        ]
        self._servers = [Owner(self, random.Random(f"{seed}-{name}"))]
        self._loops = {role: Loop(role.step) for role in self._users + self._servers}

    def living_peers(self):
        return [entry["name"] for seat in self._others if (entry := self.directory.entry(seat))]

    def publish(self, **entry):
        self.directory.publish(self.seat, {"name": self.name, **entry})

    def check(self, rounds):
        """Raise what any thread has raised, or if one cannot take that many more steps."""
        for loop in self._loops.values():
            loop.advance(rounds)
        return sum(
            (collections.Counter(dict(r.counts)) for r in self._loops), collections.Counter()
        )

    def stop_using(self):
        self._stop(self._users)

    def stop_serving(self):
        self._stop(self._servers)

    def _stop(self, roles):
        for role in roles:
            self._loops[role].stop()
            role.close()


def join(site, *arguments):
    site.member = Member(site.engine, *arguments)

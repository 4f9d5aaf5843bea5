"""One process of a soak. The functions run in a `Child`, on its site."""

import collections
import contextlib
import importlib
import random

import tensorferry as ferry
from tests.soak import model
from tests.soak.client import Client
from tests.soak.messages import Receiver, Sender
from tests.soak.owner import Owner
from tests.support import Loop

SEATS = 4


class Member:
    """Serves each of the others and uses each of them, in threads of its own."""

    def __init__(self, engine, directory, seat, name, seed, with_torch=False):
        def dice(role):
            return random.Random(f"{seed}-{name}-{role}")

        self.torch = importlib.import_module("torch") if with_torch else None
        self.host = engine.address.rpartition(":")[0]
        self.engine, self.directory, self.seat, self.name = engine, directory, seat, name
        self.mappable_pool = engine.empty(model.POOL.shape, model.POOL.dtype)
        self.mappable_pool[:] = model.POOL
        self._others = [other for other in range(SEATS) if other != seat]
        self._users = [Client(self, dice(other), other) for other in self._others]
        self._users.append(Sender(self, dice("sender"), self._others))
        self._receiver = Receiver(self, dice("receiver"))
        self._servers = [Owner(self, dice("owner")), self._receiver]
        self._loops = {role: Loop(role.step) for role in self._users + self._servers}

    def living_peers(self):
        return [entry["name"] for seat in self._others if (entry := self.directory.entry(seat))]

    def publish(self, **entry):
        self.directory.publish(
            self.seat, {"name": self.name, "listener": self._receiver.listener.address, **entry}
        )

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

    def abandon(self):
        """End the threads, which the closing of the engine has interrupted."""
        for loop in self._loops.values():
            with contextlib.suppress(ferry.ClosedError, ferry.TransferCancelledError):
                loop.stop()

    def _stop(self, roles):
        for role in roles:
            self._loops[role].stop()
            role.close()


def join(site, *arguments):
    site.member = Member(site.engine, *arguments)

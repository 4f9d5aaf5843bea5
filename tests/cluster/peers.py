"""The actors that the tests of the tensor transports command, and the data that they move."""

import contextlib
import os
import signal
from pathlib import Path

import ray
import torch
from ray._private.worker import global_worker

from tensorferry.integrations import ray as ferry_ray
from tests.support import PATIENCE, MiB, eventually, pattern

# Too large to ride in Ray's messages, and not a whole number of pages.
LARGE = 3 * MiB + 8


ferry_ray.register()


@ray.remote
class Host:
    def __init__(self, variables):
        os.environ.update(variables)
        ferry_ray.register()
        self.kept = {}

    def run(self, function, *arguments):
        return function(self.kept, *arguments)

    @ray.method(tensor_transport="FERRY")
    def numbers(self, nbytes, seed):
        return numbers(nbytes, seed)


class Peer:
    """Runs `function(kept, *arguments)` in an actor. `kept` is a dict that lasts between calls."""

    def __init__(self, actor):
        self.actor = actor

    def call(self, function, *arguments):
        __tracebackhide__ = True
        return ray.get(self.actor.run.remote(function, *arguments), timeout=PATIENCE)

    def offer(self, function, *arguments, transport="FERRY"):
        """Return a ref to the result, once it exists."""
        ref = self.actor.run.options(tensor_transport=transport).remote(function, *arguments)
        ray.wait([ref], timeout=PATIENCE, fetch_local=False)
        return ref

    def offer_numbers(self, nbytes=LARGE, seed=0, device="cpu", transport="FERRY"):
        return self.offer(lambda _: numbers(nbytes, seed).to(device), transport=transport)

    def expect(self, ref, nbytes=LARGE, seed=0, transport="FERRY"):
        """Receive it, check it, and return the route that it took."""
        __tracebackhide__ = True
        before = self.stats(transport)["received"]
        assert self.call(lambda _, got: torch.equal(got.cpu(), numbers(nbytes, seed)), ref)
        after = self.stats(transport)["received"]
        (route,) = [name for name, count in after.items() if count != before.get(name)]
        return route

    def stats(self, transport="FERRY"):
        return self.call(lambda _: ferry_ray.stats(transport))

    def wait_until_nothing_is_offered(self):
        eventually(lambda: self.stats()["objects"] == 0, PATIENCE)

    @property
    def pid(self):
        return self.call(lambda _: os.getpid())

    def wait_for_restart(self):
        def answers():
            with contextlib.suppress(ray.exceptions.RayActorError):
                return self.pid

        eventually(answers, PATIENCE)

    @contextlib.contextmanager
    def frozen(self):
        os.kill(pid := self.pid, signal.SIGSTOP)
        try:
            tasks = list(Path(f"/proc/{pid}/task").glob("*/stat"))
            eventually(lambda: all(") T " in task.read_text() for task in tasks if task.exists()))
            yield pid
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def numbers(nbytes=LARGE, seed=0):
    return torch.from_numpy(pattern(nbytes, seed).copy())


def shipment_of(ref):
    """The metadata that Ray hands to a consumer."""
    return global_worker.rdt_manager.wait_for_tensor_transport_metadata(ref.hex(), PATIENCE)


def slabs_of(pid):
    """The bytes of memory in each file of shared memory that a process has open."""
    sizes = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(descriptor).startswith("/memfd:tensorferry "):
                sizes.append(descriptor.stat().st_blocks * 512)
    return sizes

"""One Ray cluster of two nodes for every test here. Its driver is the test process."""

import contextlib
from pathlib import Path

import pytest

from benchmarks.harness.local_ray import local_cluster
from benchmarks.harness.machine import outside_interfaces
from tensorferry import compat
from tests.support.outside import ROOT


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # Two clusters that start together on a small machine both time out.
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(scope="package")
def cluster():
    """Its workers can import `tests` and the drop-ins, and have two emulated NPUs.

    Pin actors with `cluster.on(0 or 1, ActorClass)`.
    """
    if outside_interfaces():
        pytest.skip("Ray listens on every interface: run pytest under scripts/loopback-only")
    site = Path(compat.__file__).with_name("_site")
    variables = {"PYTHONPATH": f"{site}:{ROOT}", "TENSORFERRY_EMULATE_NPU": "2"}
    with local_cluster(["127.0.0.1", "127.0.0.2"], variables) as cluster:
        yield cluster


@pytest.fixture
def start_actor(cluster):
    """Starts actors that are killed after the test. Each costs seconds if it imports torch."""
    import ray

    with contextlib.ExitStack() as cleanup:

        def start_actor(node, actor_class, *arguments, **options):
            actor = cluster.on(node, actor_class, **options).remote(*arguments)
            cleanup.callback(ray.kill, actor)
            return actor

        yield start_actor


@pytest.fixture(scope="package")
def _peers(cluster):
    from tests.cluster.peers import Host, Peer

    places = [(0, {}), (0, {}), (1, {"TENSORFERRY_TRANSPORTS": "tcp"})]
    hosts = [
        cluster.on(node, Host, max_restarts=-1).remote(variables) for node, variables in places
    ]
    return [Peer(host) for host in hosts]


def _peer_fixture(index):
    @pytest.fixture
    def peer(_peers):
        yield _peers[index]
        _peers[index].call(lambda kept: kept.clear())

    return peer


# Actors that have torch and "FERRY", and last from test to test. `near` is on the producer's node.
# `far` is on the other and keeps to tcp, since both nodes share this kernel.
producer, near, far = map(_peer_fixture, range(3))

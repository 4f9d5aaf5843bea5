"""Subscribers on several hosts, which pass a version on to each other."""

import contextlib
import subprocess
import time

import numpy as np
import pytest

import tensorferry as ferry
from benchmarks.weights.network import switched_hosts
from tests.support import MiB, assert_same, eventually
from tests.weights.stamps import (
    NAMES,
    advance,
    assert_at,
    bytes_served,
    start_sharing,
    tensors_of,
    tree_of,
)

SIZE = 16 * MiB


@pytest.fixture
def network():
    with contextlib.ExitStack() as cleanup:
        try:
            yield cleanup.enter_context(switched_hosts(4, "200mbit"))
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make a network of namespaces here: {error}")


@pytest.fixture
def on(network, spawn):
    """Makes a child on that host."""
    return lambda n, ip=None: spawn(
        launcher=network[n].launcher, address=f"{ip or network[n].ip}:0"
    )


def subscribe(site, ticket, **options):
    site.subscription = site.engine.subscribe(ticket, into=tree_of(99, SIZE), **options)


def sync(site, version):
    assert site.subscription.sync(version) == version
    assert_at(site.subscription.tree, version)


def sync_together(replicas, version, function=sync):
    for replica in replicas:
        replica.begin(function, version)
    for replica in replicas:
        replica.result()


def copies_served(child, nbytes=SIZE):
    return child.call(bytes_served) / nbytes


def test_the_trainer_sends_about_one_copy_and_serves_no_late_joiner(on):
    trainer, replicas = on(0), [on(1), on(2), on(3)]
    ticket = trainer.call(start_sharing, SIZE)
    for replica in replicas:
        replica.call(subscribe, ticket)
    sync_together(replicas, 0)
    trainer.call(advance)
    sync_together(replicas[:2], 1)
    sync_together(replicas[2:], 1)
    assert copies_served(trainer) < 2.6


def test_without_relays_each_reads_its_own_copy(on):
    trainer, replicas = on(0), [on(1), on(2)]
    ticket = trainer.call(start_sharing, SIZE)
    for replica, relay in zip(replicas, (False, True), strict=True):
        replica.call(subscribe, ticket, relay=relay)
        replica.call(sync, 0)
    assert copies_served(trainer) == 2


def test_one_host_brings_each_byte_in_once_whatever_the_layouts(on):
    def subscribe_to_columns(site, start, width):
        site.start, site.parts = start, {name: np.zeros((rows, width), np.int32) for name in NAMES}
        into = {name: ferry.Slice(part, (0, start)) for name, part in site.parts.items()}
        site.subscription = site.engine.subscribe(ticket, into=into, names=NAMES)

    def sync_columns(site, version):
        site.subscription.sync(version)
        for name, values in tensors_of(version, SIZE).items():
            assert_same(site.parts[name], values[:, site.start :][:, : site.parts[name].shape[1]])

    trainer, rows = on(0), len(tensors_of(0, SIZE)["a"])
    replicas = [on(1, "127.0.0.1") for _ in range(3)]
    ticket = trainer.call(start_sharing, SIZE)
    for replica, columns in zip(replicas, [(0, 32), (32, 32), (16, 40)], strict=True):
        replica.call(subscribe_to_columns, *columns)
    sync_together(replicas, 0, sync_columns)
    assert copies_served(trainer) < 1.3


@pytest.mark.parametrize("fault", ["kill", "freeze", "cut_off", "slow_uplink", "slow_downlink"])
def test_a_relay_that_fails_costs_the_others_a_retry(network, on, fault):
    trainer, (relay, *others) = on(0), [on(1), on(2), on(3)]
    ticket = trainer.call(start_sharing, SIZE)
    for replica in (relay, *others):
        replica.call(subscribe, ticket)
    network[1].limit("200mbit", "20mbit")
    relay.call(lambda site: setattr(site, "waiting", site.subscription.start_prefetch()))
    eventually(lambda: trainer.call(bytes_served))
    started = time.monotonic()
    for replica in others:
        replica.begin(sync, 0)
    eventually(lambda: relay.call(bytes_served))
    {
        "kill": relay.kill,
        "freeze": relay.freeze,
        "cut_off": lambda: network[1].limit("8bit", "8bit"),
        "slow_uplink": lambda: network[1].limit("2mbit", "200mbit"),
        "slow_downlink": lambda: network[1].limit("200mbit", "2mbit"),
    }[fault]()
    for replica in others:
        replica.result()
    # At the relay's speed it would take over a minute.
    assert time.monotonic() - started < 20
    relay.kill()


def test_a_relay_that_has_moved_on_gives_no_bytes_of_its_new_version(network, on):
    trainer, fast, slow = on(0), on(1), on(2)
    ticket = trainer.call(start_sharing, SIZE)
    for replica in (fast, slow):
        replica.call(subscribe, ticket)
    fast.call(sync, 0)
    network[2].limit("200mbit", "50mbit")
    slow.begin(sync, 0)
    eventually(lambda: fast.call(bytes_served))
    trainer.call(advance)
    fast.call(sync, 1)
    slow.result()
